// Decides what a host does next for one sandbox. It reads nothing and changes nothing, so every case can be tested alone.
import type { Status } from '../../shared/lifecycle.ts';
import type { SandboxItem } from '../../shared/store/sandbox-item.ts';
import type { Captured } from './uploader.ts';

export type Order = Pick<
  SandboxItem,
  'status' | 'unsaved' | 'frozen' | 'cold' | 'rollback' | 'interrupted' | 'leaving'
>;

/** What the host has of the sandbox. */
export interface LocalFacts {
  hasVm: boolean;
  hasDisk: boolean;
  /** Whether the capture that the item names is whole here. It is unknown until a `check-capture` step has asked. */
  hasCapture?: boolean;
  /** The capture of a pause that this agent is uploading. */
  uploadingCaptureId?: number;
}

export type Step =
  | { do: 'wait' }
  | { do: 'check-capture'; capture: Captured }
  | { do: 'start'; from: 'disk' | 'snapshot' | 'stopped-vm' }
  /** The VM is gone, but the capture of its pause is whole. Once that is in the bucket, a start loses nothing. */
  | { do: 'save-capture'; capture: Captured }
  | { do: 'roll-back'; to: NonNullable<SandboxItem['rollback']> }
  | { do: 'keep-running' }
  /** Without a capture from an earlier agent, the guest is stopped and captured first. */
  | { do: 'upload-pause'; capture?: Captured }
  | { do: 'finish-pause' }
  /** The sweeper gave this host up for lost, and nobody has claimed the sandbox since. */
  | { do: 'carry-on'; status: Status }
  | { do: 'rescue-disk' }
  /** Work that is not in the bucket is out of reach. Only the user may choose to go on without it. */
  | { do: 'report-loss' }
  | { do: 'destroy' };

function startStep({ unsaved, frozen, cold, rollback }: Order, { hasVm, hasDisk, hasCapture }: LocalFacts): Step {
  if (rollback) return unsaved && !(hasVm && hasDisk) ? { do: 'report-loss' } : { do: 'roll-back', to: rollback };
  if (cold) return unsaved && !hasDisk ? { do: 'report-loss' } : { do: 'start', from: 'disk' };
  if (hasVm) return { do: 'start', from: 'stopped-vm' };
  if (!unsaved) return { do: 'start', from: 'snapshot' };
  if (frozen && hasCapture === undefined) return { do: 'check-capture', capture: frozen };
  return frozen && hasCapture ? { do: 'save-capture', capture: frozen } : { do: 'report-loss' };
}

function pauseStep({ unsaved, frozen }: Order, { hasVm, hasDisk, hasCapture, uploadingCaptureId }: LocalFacts): Step {
  if (!unsaved) return { do: 'finish-pause' };
  if (frozen && frozen.capture_id === uploadingCaptureId) return { do: 'wait' };
  // An earlier agent's capture counts only if it reached the local disk before whatever ended that agent.
  if (frozen && hasCapture === undefined) return { do: 'check-capture', capture: frozen };
  const capture = hasCapture ? frozen : undefined;
  return hasDisk && (capture || hasVm) ? { do: 'upload-pause', capture } : { do: 'report-loss' };
}

function errorStep({ interrupted, leaving }: Order, { hasVm }: LocalFacts): Step {
  if (interrupted === 'running' && !hasVm) return { do: 'report-loss' };
  if (interrupted) return { do: 'carry-on', status: interrupted };
  return leaving ? { do: 'rescue-disk' } : { do: 'wait' };
}

export function nextStep(order: Order, local: LocalFacts): Step {
  switch (order.status) {
    case 'forking':
      // Its room is reserved, and its snapshot is not there yet.
      return { do: 'wait' };
    case 'creating':
    case 'resuming':
      return startStep(order, local);
    case 'running':
      return local.hasVm ? { do: 'keep-running' } : { do: 'report-loss' };
    case 'pausing':
      return pauseStep(order, local);
    case 'error':
      return errorStep(order, local);
    case 'destroying':
      return { do: 'destroy' };
    case 'paused':
    case 'destroyed':
    case 'failed':
      throw new Error(`A sandbox that is ${order.status} cannot have an owner.`);
  }
}
