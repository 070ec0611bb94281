"""Allocates, checks and frees memory and files without end, and answers each line of input with its count of checks."""
import hashlib
import mmap
import os
import random
import select
import sys

KEPT = 24
os.makedirs("/root/churn", exist_ok=True)
pool = os.urandom(2 << 20)
blocks, files, checks = [], [], 0


def content():
    start = random.randrange(1 << 20)
    return pool[start : start + random.choice([1, 3, 8, 40, 250]) * 4096]


def check(data, digest, what):
    global checks
    checks += 1
    if hashlib.md5(data).digest() != digest:
        sys.exit(f"{what} has changed")


def check_file(path, digest):
    with open(path, "rb") as file:
        # Makes the read come from the disk.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        check(file.read(), digest, path)


pool_digest = hashlib.md5(pool).digest()
for number in range(1 << 60):
    data = content()
    block = mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE)
    block[:] = data
    blocks.append((block, hashlib.md5(data).digest()))
    if len(blocks) > KEPT:
        check(*blocks.pop(random.randrange(KEPT)), "memory")
    if number % 4 == 0:
        path, data = f"/root/churn/{number}", content()
        with open(path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        files.append((path, hashlib.md5(data).digest()))
    if len(files) > KEPT:
        path, digest = files.pop(random.randrange(KEPT))
        check_file(path, digest)
        os.remove(path)
    if select.select([0], [], [], 0)[0] and sys.stdin.readline():
        check(pool, pool_digest, "the pool")
        for each in blocks:
            check(*each, "memory")
        for each in files:
            check_file(*each)
        print("whole after", checks, flush=True)
