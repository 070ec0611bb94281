// Debian's Node compiles its own modules at every start. The tools drive has a V8 snapshot of a Node that has done so,
// which runs the CommonJS script on its standard input. Guests that 0.1.0 stored do not have it.

/** At the top of the tools drive. */
export const NODE_SNAPSHOT_NAME = 'node.snapshot';

/** The snapshot is made with these, and is used with them. Its scripts' time goes to system calls, so compilers would not pay. */
export const NODE_SNAPSHOT_FLAGS = ['--jitless', '--no-expose-wasm', '--single-threaded', '--v8-pool-size=1'];
