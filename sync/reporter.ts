import type { Op } from './ops.ts';
import type { SyncChange, SyncConflict, SyncEvent, SyncProblem, SyncReport, SyncSide } from './types.ts';

/** The report of a long sync keeps only the newest conflicts. Each is still emitted as an event. */
const CONFLICTS_KEPT = 10_000;

function changeOf(op: Op): SyncChange {
  const { side, path } = op;
  if (op.do !== 'put') return { side, path, action: op.do === 'remove' ? 'delete' : op.do };
  return op.from
    ? { side, path, action: 'rename', from: op.from.path }
    : { side, path, action: op.old ? 'update' : 'create' };
}

const keyOf = ({ side, path, reason }: SyncProblem): string => `${side}\0${path}\0${reason}`;

/** Tells the caller what happens, and adds it up. */
export class Reporter {
  readonly report: SyncReport = {
    changes: { local: 0, remote: 0 },
    contentBytes: { local: 0, remote: 0 },
    conflicts: [],
    problems: [],
  };
  readonly emit: (event: SyncEvent) => void;

  constructor(onEvent: (event: SyncEvent) => void = () => {}) {
    this.emit = onEvent;
  }

  get changes(): number {
    return this.report.changes.local + this.report.changes.remote;
  }

  sent(side: SyncSide, bytes: number): void {
    this.report.contentBytes[side] += bytes;
  }

  done(op: Op): void {
    this.report.changes[op.side]++;
    if (op.do === 'put' && op.keepAs) this.conflict({ side: op.side, path: op.path, keptAs: op.keepAs });
    this.emit({ type: 'change', ...changeOf(op) });
  }

  conflict(conflict: SyncConflict): void {
    if (this.report.conflicts.push(conflict) > CONFLICTS_KEPT) this.report.conflicts.shift();
    this.emit({ type: 'conflict', ...conflict });
  }

  /** Reports the current problems. One that persists is emitted only once. */
  settled(problems: SyncProblem[]): void {
    const told = new Set(this.report.problems.map(keyOf));
    this.report.problems = problems;
    for (const problem of problems) if (!told.has(keyOf(problem))) this.emit({ type: 'problem', ...problem });
    this.emit({ type: 'synced' });
  }
}
