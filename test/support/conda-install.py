"""Installs packages from conda-forge in a folder: `conda-install.py PREFIX SPEC...`."""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rattler import Client, Config, Gateway, VirtualPackage, install, solve


async def main(prefix: Path, specs: list[str]) -> None:
    # The machine's mirrors and proxies, where it has any.
    client = Client.from_config(Config.load_from_default_locations("pixi"))
    with TemporaryDirectory(dir=prefix.parent) as folder:
        gateway = Gateway(cache_dir=Path(folder), client=client)
        records = await solve(["conda-forge"], specs, gateway=gateway, virtual_packages=VirtualPackage.detect())
        await install(records, prefix, cache_dir=Path(folder), client=client, show_progress=False)


asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
