// Probes of a guest. They take a sandbox of either version's SDK, and use only what the release has.

/** The trimmed output of a script that has to succeed. */
export async function sh(sandbox, script, options = {}) {
  return (await sandbox.exec(script, { ...options, check: true })).stdout.trim();
}

/** Starts a process that keeps the words that it is told in its memory, and nowhere else. */
export async function startRememberer(sandbox) {
  await sh(sandbox, 'mkfifo /run/told /run/remembered');
  return sandbox.processes.start(
    'echo listening; while read -r word </run/told; do words+=" $word"; echo $words >/run/remembered; done',
  );
}

/** Tells that process a word, and gives all that it has been told. */
export function tell(sandbox, word) {
  return sh(sandbox, `echo ${word} >/run/told; cat /run/remembered`, { timeout_ms: 120_000 });
}

/** Reads a process's output from its start until that matches. */
export async function outputUntil(process, pattern) {
  let output = '';
  for await (const { text } of process) {
    output += text;
    if (pattern.test(output)) break;
  }
  return output;
}

/** Which of the stand-in internet's two sites the guest can fetch. */
export async function reachableSites(sandbox) {
  const script = 'for site in mirror.test second.test; do curl -sf -m 60 -o /dev/null $site && echo $site; done; true';
  return (await sh(sandbox, script)).split('\n').filter(Boolean);
}
