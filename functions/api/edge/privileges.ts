import koffi from 'koffi';

/** Becomes this user and group for good. Node's own `setuid` refuses wherever libuv might use io_uring, as Debian's. */
export function dropRoot(id: number): void {
  const libc = koffi.load('libc.so.6');
  const steps = [
    () => libc.func('int setgroups(size_t count, void *groups)')(0, null),
    () => libc.func('int setgid(uint32_t id)')(id),
    () => libc.func('int setuid(uint32_t id)')(id),
  ];
  if (!steps.every((step) => step() === 0)) throw new Error(`The edge could not become user ${id}.`);
}
