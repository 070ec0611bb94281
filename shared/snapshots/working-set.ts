import { PAGE_BYTES } from '../units.ts';
import { type HotRun, MAX_HOT_RUN_PAGES } from './manifest-layout.ts';
import { type PageRange, PageSet } from './page-set.ts';

/** A page leaves the working set once this many wakes in a row have done without it. */
export const MAX_IDLE_WAKES = 4;
/** A prediction is stored as a page on its last wake, so it goes unless that wake needs it. */
const PREDICTED_AGE = MAX_IDLE_WAKES - 1;

export type WorkingSetPart = 'recorded' | 'predicted';

export function rangesOf(runs: HotRun[], part: WorkingSetPart): PageRange[] {
  const wanted = runs.filter(({ age }) => age < PREDICTED_AGE === (part === 'recorded'));
  return wanted.map(({ page, pages }) => [page, page + pages]);
}

export interface WorkingSetLimits {
  bytes: number;
  /** Of those, the predictions. */
  predictedBytes: number;
}

/** The pages that a guest needs just after it wakes: those of earlier wakes, and those seen on this one. */
export class WorkingSet {
  readonly #inherited: () => HotRun[];
  readonly #maxPages: number;
  readonly #maxPredictedPages: number;
  readonly #seen = new Set<number>();
  /** Best first. */
  #predicted = new Set<number>();
  #unlikely = new PageSet();

  constructor(limits: WorkingSetLimits, inherited: () => HotRun[]) {
    this.#maxPages = limits.bytes / PAGE_BYTES;
    this.#maxPredictedPages = limits.predictedBytes / PAGE_BYTES;
    this.#inherited = inherited;
  }

  record([start, end]: PageRange): void {
    for (let page = start; page < end && this.#seen.size < this.#maxPages; page++) this.#seen.add(page);
  }

  /** New predictions go ahead of earlier ones. */
  predict({ likely, unlikely }: Prediction): void {
    this.#unlikely = PageSet.union([this.#unlikely, unlikely]);
    const predicted = new Set<number>();
    for (const [start, end] of likely) {
      for (let page = start; page < end && predicted.size < this.#maxPredictedPages; page++) predicted.add(page);
    }
    for (const page of this.#predicted) if (predicted.size < this.#maxPredictedPages) predicted.add(page);
    this.#predicted = predicted;
  }

  /** What the next snapshot carries. The pages that were needed most recently get the room. */
  runs(imagePages: number): HotRun[] {
    const ages = new Map<number, number>();
    for (const page of this.#seen) ages.set(page, 0);
    // A wake on which nothing was recorded says nothing about what is needed.
    const ageing = this.#seen.size > 0 ? 1 : 0;
    for (const { page: first, pages, age } of this.#inherited().sort((a, b) => a.age - b.age)) {
      if (age + ageing >= MAX_IDLE_WAKES) break;
      for (let page = first; page < first + pages && ages.size < this.#maxPages; page++) {
        if (!ages.has(page)) ages.set(page, age + ageing);
      }
    }
    for (const page of ages.keys()) if (this.#unlikely.has(page)) ages.delete(page);
    for (const page of this.#predicted)
      if (!ages.has(page) && ages.size < this.#maxPages) ages.set(page, PREDICTED_AGE);
    const runs: HotRun[] = [];
    for (const page of Float64Array.from(ages.keys()).sort()) {
      if (page >= imagePages) break;
      const age = ages.get(page) as number;
      const last = runs.at(-1);
      if (last?.age === age && last.page + last.pages === page && last.pages < MAX_HOT_RUN_PAGES) last.pages++;
      else runs.push({ page, pages: 1, age });
    }
    return runs;
  }
}

export interface Prediction {
  /** Best first. */
  likely: PageRange[];
  unlikely: PageSet;
}
