import { TorporError } from '../../../shared/errors.ts';
import { type CheckpointItem, getCheckpoint } from '../../../shared/store/checkpoints.ts';
import type { Caller } from '../caller.ts';
import { getRecipe } from '../store/templates.ts';
import { findTemplates, isReady } from './lookup.ts';

/** The checkpoint behind the caller's ready template of this name or id, with what the template sets laid over it. */
export async function resolveTemplate(caller: Caller, nameOrId: string): Promise<CheckpointItem | undefined> {
  const found = await findTemplates(caller, nameOrId);
  const template = found.find(isReady) ?? found[0];
  if (!template) return undefined;
  const { id, name, status, checkpoint_id, reason } = template;
  if (status !== 'ready' || !checkpoint_id) {
    const state = status === 'failed' ? `failed to build. ${reason}` : `is ${status}. Wait until it is ready.`;
    throw new TorporError('wrong_state', `The template ${name} ${state}`, { id, status });
  }
  const [checkpoint, recipe] = await Promise.all([
    getCheckpoint(caller.table, checkpoint_id),
    getRecipe(caller.table, id),
  ]);
  return checkpoint && recipe && { ...checkpoint, rootfs: name, command_defaults: recipe.defaults };
}
