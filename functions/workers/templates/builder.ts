// The sandbox in which a template's steps run. Its id is on the template's item before it exists.

import { newId } from '../../../shared/ids.ts';
import { isEndingOrEnded, isStarting } from '../../../shared/lifecycle.ts';
import { getCheckpoint } from '../../../shared/store/checkpoints.ts';
import { failureOf } from '../../../shared/store/sandbox-reason.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import { CreateSandbox } from '../../../shared/wire/sandboxes.ts';
import type { Caller } from '../../control/caller.ts';
import { Guest } from '../../control/guest/guest.ts';
import { createSandbox } from '../../control/sandboxes/create.ts';
import { destroySandbox } from '../../control/sandboxes/destroy.ts';
import { watch } from '../../control/sandboxes/lookup.ts';
import { BuildFailed } from './failures.ts';
import type { TemplateLease } from './lease.ts';

/** If no worker ever comes back to a builder, the sweeper destroys it this long after the build's time is up. */
const SPARE_SECONDS = 600;

/** Why the template's builder is of no more use, if that is so. */
export async function builderProblem({ table, item }: TemplateLease): Promise<string | undefined> {
  const sandbox = item.builder_id ? await getSandbox(table, item.builder_id) : undefined;
  if (!sandbox) return 'The builder is gone.';
  if (sandbox.status !== 'error' && !isEndingOrEnded(sandbox.status)) return undefined;
  return `The builder was lost. ${failureOf(sandbox) ?? `It is ${sandbox.status}.`}`;
}

export async function discardBuilder(caller: Caller, lease: TemplateLease): Promise<void> {
  const { builder_id } = lease.item;
  if (!builder_id) return;
  const sandbox = await getSandbox(lease.table, builder_id);
  if (sandbox) await destroySandbox(caller, sandbox);
  await lease.save({ builder_id: undefined });
}

/** A builder in the state that the steps so far have left: the one that ran them, or else a new one. */
export async function ensureBuilder(caller: Caller, lease: TemplateLease): Promise<Guest> {
  const { id: builds, builder_id, checkpoint_id, image, shape, disk_mib, timeout_seconds } = lease.item;
  if (builder_id && !(await builderProblem(lease))) return new Guest(caller, builder_id);
  await discardBuilder(caller, lease);
  const from = checkpoint_id ? await getCheckpoint(lease.table, checkpoint_id) : undefined;
  if (checkpoint_id && !from) throw new BuildFailed('The checkpoint of the step before is gone.');

  const id = newId('sb');
  await lease.save({ builder_id: id });
  const request = { shape, disk_mib, rootfs: image, destroy_after_seconds: timeout_seconds + SPARE_SECONDS };
  let sandbox = await createSandbox(caller, CreateSandbox.parse(request), { id, builds, from });
  // The first sandbox of a shape waits for a kernel to boot.
  while (isStarting(sandbox.status)) sandbox = await watch(caller, sandbox, ({ status }) => !isStarting(status));
  return new Guest(caller, id);
}
