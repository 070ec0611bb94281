// Decides what a host does next for one sandbox. It reads nothing and changes nothing, so every case can be tested alone.
import type { SandboxState, StateIn } from '../../shared/store/sandbox-state.ts';
import type { Captured } from './uploader.ts';

/** What the host has of the sandbox. */
export interface LocalFacts {
  hasVm: boolean;
  hasDisk: boolean;
  /** The capture of the stopped guest, as the item names it. */
  frozen?: Captured;
  /** Whether that capture is whole here. It is unknown until a `check-capture` step has asked. */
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
  | { do: 'roll-back' }
  | { do: 'keep-running' }
  /** Without a capture from an earlier agent, the guest is stopped and captured first. */
  | { do: 'upload-pause'; capture?: Captured }
  | { do: 'finish-pause' }
  /** The sweeper gave this host up for lost, and nobody has claimed the sandbox since. */
  | { do: 'carry-on' }
  | { do: 'rescue-disk' }
  /** Work that is not in the bucket is out of reach. Only the user may choose to go on without it. */
  | { do: 'report-loss' }
  | { do: 'destroy' };

function startStep(
  { unsaved, from }: Pick<StateIn<'resuming'>, 'unsaved' | 'from'>,
  { hasVm, hasDisk, frozen, hasCapture }: LocalFacts,
): Step {
  if (typeof from === 'object') return unsaved && !(hasVm && hasDisk) ? { do: 'report-loss' } : { do: 'roll-back' };
  if (from === 'disk') return unsaved && !hasDisk ? { do: 'report-loss' } : { do: 'start', from: 'disk' };
  if (hasVm) return { do: 'start', from: 'stopped-vm' };
  if (!unsaved) return { do: 'start', from: 'snapshot' };
  if (frozen && hasCapture === undefined) return { do: 'check-capture', capture: frozen };
  return frozen && hasCapture ? { do: 'save-capture', capture: frozen } : { do: 'report-loss' };
}

function pauseStep(
  { unsaved }: StateIn<'pausing'>,
  { hasVm, hasDisk, frozen, hasCapture, uploadingCaptureId }: LocalFacts,
): Step {
  if (!unsaved) return { do: 'finish-pause' };
  if (frozen && frozen.capture_id === uploadingCaptureId) return { do: 'wait' };
  // An earlier agent's capture counts only if it reached the local disk before whatever ended that agent.
  if (frozen && hasCapture === undefined) return { do: 'check-capture', capture: frozen };
  const capture = hasCapture ? frozen : undefined;
  return hasDisk && (capture || hasVm) ? { do: 'upload-pause', capture } : { do: 'report-loss' };
}

function errorStep(state: StateIn<'error'>, { hasVm }: LocalFacts): Step {
  if (state.kind !== 'interrupted') return { do: state.kind === 'rescuing' ? 'rescue-disk' : 'wait' };
  return { do: state.interrupted.status === 'running' && !hasVm ? 'report-loss' : 'carry-on' };
}

export function nextStep(state: SandboxState, local: LocalFacts): Step {
  switch (state.status) {
    case 'forking':
      // Its room is reserved, and its snapshot is not there yet.
      return { do: 'wait' };
    case 'creating':
      return startStep({ unsaved: false, from: 'memory' }, local);
    case 'resuming':
      return startStep(state, local);
    case 'running':
      return local.hasVm ? { do: 'keep-running' } : { do: 'report-loss' };
    case 'pausing':
      return pauseStep(state, local);
    case 'error':
      return errorStep(state, local);
    case 'destroying':
      return { do: 'destroy' };
    case 'paused':
    case 'destroyed':
    case 'failed':
      throw new Error(`A sandbox that is ${state.status} cannot have an owner.`);
  }
}
