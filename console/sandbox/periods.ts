// A sandbox's life as periods, from the transitions of its audit trail.
import { isFinal, isTransitional, type Status } from '../../shared/lifecycle.ts';

export interface Transition {
  at: string;
  to?: Status;
  cause?: string;
}

export interface Period {
  kind: 'running' | 'paused' | 'error' | 'changing';
  from: number;
  /** The newest period of a living sandbox has no end. */
  to?: number;
  cause?: string;
  /** Where to ask the ledger about a running period, whose meter starts and stops in the changes around it. */
  billed?: { from: number; to?: number };
}

/** Takes transitions oldest first. The windows in `billed` never overlap. */
export function periodsOf(transitions: Transition[]): Period[] {
  const periods: Period[] = [];
  for (const { at, to: status, cause } of transitions) {
    if (!status) continue;
    const last = periods.at(-1);
    const kind = isTransitional(status) ? 'changing' : (status as Period['kind']);
    if (last?.kind === kind) continue;
    if (last) last.to = Date.parse(at);
    if (isFinal(status)) break;
    periods.push({ kind, from: Date.parse(at), cause });
  }
  for (const [index, period] of periods.entries()) {
    if (period.kind !== 'running') continue;
    const [before, after, next] = [periods[index - 1], periods[index + 1], periods[index + 2]];
    // A change between two runs, such as a reboot, goes to the later one.
    const endsInChange = after?.kind === 'changing' && next?.kind !== 'running';
    period.billed = {
      from: before?.kind === 'changing' ? before.from : period.from,
      to: (endsInChange ? after : period).to,
    };
  }
  return periods;
}
