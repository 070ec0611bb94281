// The lifecycle actions. Those that lose something, or that have a choice, ask first.
import { useState } from 'preact/hooks';
import type { Sandbox } from '../../sdk/index.ts';
import { counted } from '../../shared/figures.ts';
import { isEndingOrEnded } from '../../shared/lifecycle.ts';
import { moment } from '../format.ts';
import { refresh } from '../live.ts';
import { once } from '../once.ts';
import { Button, Field } from '../parts/controls.tsx';
import { openDialog, runAction } from '../parts/overlays.tsx';

/** Long enough for the order to be stored, so that the status in between shows. */
const ORDER_STORED_MS = 300;

function askToFork(sandbox: Sandbox): void {
  openDialog({
    title: `Fork ${sandbox.name}`,
    verb: 'Fork',
    content: (
      <>
        <p class="muted">Each copy has its memory, processes and disk as they are now.</p>
        <Field label="Copies">
          {(links) => <input {...links} name="count" type="number" min={1} max={100} defaultValue="1" required />}
        </Field>
        <label class="check">
          <input type="checkbox" name="paused" /> Leave them paused
        </label>
      </>
    ),
    action(field) {
      const [count, start_paused] = [Number(field('count')), field('paused') !== ''];
      return once(['fork', sandbox.id, count, start_paused], async (idempotencyKey) => {
        const forks = await sandbox.forkMany(count, { start_paused, idempotencyKey });
        return `Made ${counted(forks.length, 'fork')} of ${sandbox.name}.`;
      });
    },
  });
}

function askToCheckpoint(sandbox: Sandbox): void {
  openDialog({
    title: `Checkpoint ${sandbox.name}`,
    verb: 'Take checkpoint',
    content: (
      <Field label="Name" hint="You can roll back to it, or start new sandboxes from it.">
        {(links) => <input {...links} name="name" autocomplete="off" required />}
      </Field>
    ),
    action: (field) =>
      once(['checkpoint', sandbox.id, field('name')], async (idempotencyKey) => {
        const { name } = await sandbox.checkpoint({ name: field('name'), idempotencyKey });
        return `Took the checkpoint ${name}.`;
      }),
  });
}

function askToReboot(sandbox: Sandbox): void {
  openDialog({
    title: `Reboot ${sandbox.name}?`,
    verb: 'Reboot',
    dangerous: true,
    content: <p>Its processes and memory are lost. Its disk stays.</p>,
    action: () => sandbox.reboot().then(() => `Rebooted ${sandbox.name}.`),
  });
}

function askToDestroy(sandbox: Sandbox): void {
  openDialog({
    title: `Destroy ${sandbox.name}?`,
    verb: 'Destroy',
    dangerous: true,
    content: <p>Its memory and disk are deleted for good. Its forks and checkpoints stay.</p>,
    action: () => sandbox.destroy().then(() => `Destroyed ${sandbox.name}.`),
  });
}

/** Resuming after an error can drop work, so it is never one click. */
function askToRecover(sandbox: Sandbox): void {
  const safe = sandbox.info.last_durable_at;
  openDialog({
    title: `Recover ${sandbox.name}?`,
    verb: 'Resume',
    dangerous: true,
    content: (
      <>
        <p>It goes back to {safe ? `${moment(safe)}, its last safe point` : 'a fresh guest'}. Later work is lost.</p>
        <label class="check">
          <input type="checkbox" name="cold" /> Boot its newest disk instead, without memory
        </label>
      </>
    ),
    action: (field) => sandbox.resume({ cold: field('cold') !== '' }).then(() => `Resumed ${sandbox.name}.`),
  });
}

/** `brief` is for a row of a table. */
export function Actions({ sandbox, brief }: { sandbox: Sandbox; brief?: boolean }) {
  const [busy, setBusy] = useState(false);
  const { status, name } = sandbox;
  if (isEndingOrEnded(status)) return null;

  const sleeps = status === 'paused' || status === 'pausing' || status === 'error';
  const isSettled = !busy && (status === 'running' || status === 'paused');
  const turn = async (): Promise<void> => {
    if (status === 'error') return askToRecover(sandbox);
    setBusy(true);
    setTimeout(refresh, ORDER_STORED_MS);
    await runAction(() =>
      sleeps ? sandbox.resume().then(() => `Resumed ${name}.`) : sandbox.pause().then(() => `Paused ${name}.`),
    );
    setBusy(false);
  };
  const subject = brief ? name : undefined;
  return (
    <div class="row end">
      <Button
        look="primary"
        icon={sleeps ? 'play' : 'pause'}
        subject={subject}
        off={!isSettled && status !== 'error'}
        onClick={turn}
      >
        {sleeps ? 'Resume' : 'Pause'}
      </Button>
      <Button icon="fork" subject={subject} off={!isSettled} onClick={() => askToFork(sandbox)}>
        Fork
      </Button>
      {!brief && (
        <>
          <Button icon="checkpoint" off={!isSettled} onClick={() => askToCheckpoint(sandbox)}>
            Checkpoint
          </Button>
          <Button icon="reboot" off={!isSettled} onClick={() => askToReboot(sandbox)}>
            Reboot
          </Button>
        </>
      )}
      <Button look="danger" icon="trash" subject={subject} onClick={() => askToDestroy(sandbox)}>
        Destroy
      </Button>
    </div>
  );
}
