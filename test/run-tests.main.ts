// Sets the machine up and runs Vitest as root, which VMs need. Arguments go to Vitest.
import { spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { installPackages } from '../cli/setup/packages.ts';
import { becomeRoot } from '../cli/setup/root.ts';
import { runCommand } from '../cli/terminal.ts';
import { packageRoot } from '../shared/programs.ts';

/** What tests in many files run. A file installs a larger program itself, if only it needs that. */
const SYSTEM_PACKAGES = ['git', 'make', 'openssl', 'procps', 'python3-venv'];

runCommand(async () => {
  await becomeRoot();
  await (await import('../cli/setup/setup.ts')).setUpMachine();
  // Newer systems have moved `fincore` to a package that older ones lack.
  await installPackages([...SYSTEM_PACKAGES, ...(existsSync('/usr/bin/fincore') ? [] : ['util-linux-extra'])]);
  const vitest = join(packageRoot(), 'node_modules', 'vitest', 'vitest.mjs');
  const args = [vitest, 'run', '--configLoader=runner', ...process.argv.slice(2)];
  process.exitCode = spawnSync(process.execPath, args, { cwd: packageRoot(), stdio: 'inherit' }).status ?? 1;
});
