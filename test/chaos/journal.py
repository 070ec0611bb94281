"""Runs in a guest. Keeps one journal in memory and on disk, and checks both in full before every answer.

A request is a line, `NUMBER [ENTRY]`. One whose number is not the highest yet is ignored, so any answer also settles
every request that went unanswered before it. An entry is on the disk before it is answered for. Starting adds the
entry `boot`, which is how lost memory shows.

An entry such as `?move7` adds nothing. It sets up a folder for one change that the harness then makes through the file
routes. The next request, or the next start, adds `move7` if the folder shows that change. So a change that was
acknowledged and then lost is a missing entry.
"""
import mmap
import os
import sys
from _socket import socket
from binascii import crc32

PATH = '/root/journal'
CHANGES = '/root/changes'
PENDING = '/root/pending'
RECORD_BYTES = 8192
NAME_BYTES = 60

server = socket()
# Only one keeper can have the port.
server.bind(('127.0.0.1', int(sys.argv[1])))
server.listen(16)
# O_DIRECT, or the guest's page cache would answer for a disk that has lost something.
disk = os.open(PATH, os.O_RDWR | os.O_CREAT | os.O_DIRECT | os.O_SYNC)
aligned = mmap.mmap(-1, RECORD_BYTES)


def flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def on_disk():
    records = []
    while os.preadv(disk, [aligned], len(records) * RECORD_BYTES) == RECORD_BYTES:
        records.append(aligned[:])
    return records


def checksum(previous, content):
    return crc32(content, crc32(previous[:4])).to_bytes(4, 'big')


def name_of(record):
    return record[4:4 + NAME_BYTES].decode('latin1').strip()


def append(name):
    content = name.encode().ljust(NAME_BYTES) + os.urandom(RECORD_BYTES - NAME_BYTES - 4)
    aligned[:] = checksum(memory[-1] if memory else b'', content) + content
    os.pwrite(disk, aligned, len(memory) * RECORD_BYTES)
    memory.append(aligned[:])


def prepare(name):
    os.mkdir(f'{CHANGES}/{name}')
    with open(f'{CHANGES}/{name}/old', 'wb') as file:
        file.write(b'old')
    flush(f'{CHANGES}/{name}/old')
    os.symlink(name, PENDING)
    flush('/root')


def content_of(path):
    try:
        with open(path, 'rb') as file:
            return file.read()
    except FileNotFoundError:
        return None
    except IsADirectoryError:
        return 'folder'


# For each kind of change, the one name that shows it, and what that name holds before and after.
SIGNS = {
    'upload': ('old', b'old', b'new'),
    'mkdir': ('new', None, 'folder'),
    'move': ('new', None, b'old'),
    'delete': ('old', b'old', None),
}


def settle():
    """Decides the pending change for good, so one that lands later counts for nothing."""
    if not os.path.islink(PENDING):
        return
    name = os.readlink(PENDING)
    child, before, after = SIGNS[name.rstrip('0123456789')]
    found = content_of(f'{CHANGES}/{name}/{child}')
    if found != before and name not in map(name_of, memory):
        append(name if found == after else f'torn-{name}')
    os.unlink(PENDING)
    flush('/root')


def report():
    if leftovers:
        return f'damaged: uploads from before the boot left {leftovers}'
    for index, record in enumerate(memory):
        if record[:4] != checksum(memory[index - 1] if index else b'', record[4:]):
            return f'damaged: record {index} in memory fails its checksum'
    stored = on_disk()
    if stored != memory:
        return f'damaged: memory has {[name_of(r) for r in memory]} and the disk, which differs, {[name_of(r) for r in stored]}'
    return ' '.join(map(name_of, memory))


os.makedirs(CHANGES, exist_ok=True)
flush('/root')
leftovers = [name for _, _, names in os.walk(CHANGES) for name in names if name.startswith('.torpor-upload-')]
memory = on_disk()
settle()
if not memory or name_of(memory[-1]) != 'boot':
    append('boot')
highest = 0
while True:
    connection = socket(fileno=server._accept()[0])
    # A snapshot can hold a connection whose request never comes.
    connection.settimeout(5)
    try:
        number, *entry = connection.recv(256).decode().split() or ['0']
        if int(number) > highest:
            highest = int(number)
            try:
                settle()
                for name in entry:
                    if name.startswith('?'):
                        prepare(name[1:])
                    else:
                        append(name)
                answer = report()
            except OSError as error:
                answer = f'damaged: {error}'
            connection.sendall(f'{answer}\n'.encode())
    except (ConnectionError, TimeoutError):
        pass
    connection.close()
