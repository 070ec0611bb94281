import { causeOf, StoreRefusal } from '../../shared/buckets/answers.ts';
import type { ParsedRequest } from './requests.ts';

const FAILURES_MAX = 100;
const NAMES_SHOWN = 20;
const PATH_SHOWN_CHARS = 150;
/** After one of these has worked, the bucket has what the guest last wanted under that key. */
const FINAL_CALLS: ParsedRequest['call'][] = ['put', 'completeUpload', 'delete'];
const UPLOAD_CALLS: ParsedRequest['call'][] = ['put', 'completeUpload', 'beginUpload', 'putPart'];

/** A guest's text, made fit for the item and for a terminal. */
export function sanitize(text: string, maxChars: number = PATH_SHOWN_CHARS): string {
  return text.slice(0, maxChars).replace(/[\p{Cc}\p{Surrogate}]/gu, ' ');
}

/** Paths for a sentence. A list of `cutAt` paths may be only the start of a longer one. */
export function formatPaths(paths: string[], cutAt: number = Number.POSITIVE_INFINITY): string {
  const named = paths.slice(0, NAMES_SHOWN).map((path) => sanitize(path));
  const more = paths.length - named.length;
  return `${named.join(', ')}${more > 0 ? ` and ${paths.length >= cutAt ? 'at least ' : ''}${more} more` : ''}`;
}

/** One mount's uploads, as the proxy sees them. Most programs ignore a failed `close`, so failures are kept here. */
export class UploadTracker {
  readonly #underWay = new Set<{ path: string }>();
  #endedAt = Number.NEGATIVE_INFINITY;
  #lastUploaded: string[] = [];
  /** Causes by path. */
  readonly #failures = new Map<string, string>();

  /** When an upload was last under way, on the monotonic clock. */
  get activeAt(): number {
    return this.#underWay.size > 0 ? performance.now() : this.#endedAt;
  }

  /** The files that are being uploaded, or else the one that last was, whose next part may be about to start. */
  get uploading(): string[] {
    return this.#underWay.size > 0 ? [...new Set([...this.#underWay].map(({ path }) => path))] : this.#lastUploaded;
  }

  async watch({ call, mount, name }: ParsedRequest, exchange: () => Promise<void>): Promise<void> {
    const path = `${mount.mount_path}/${name}`;
    const isUpload = UPLOAD_CALLS.includes(call);
    const upload = { path };
    if (isUpload) this.#underWay.add(upload);
    try {
      await exchange();
      if (FINAL_CALLS.includes(call)) this.#failures.delete(path);
    } catch (error) {
      const isUnmetCondition = error instanceof StoreRefusal && error.status === 412;
      if (isUpload && !isUnmetCondition && this.#failures.size < FAILURES_MAX) this.#failures.set(path, causeOf(error));
      throw error;
    } finally {
      if (this.#underWay.delete(upload)) [this.#lastUploaded, this.#endedAt] = [[path], performance.now()];
    }
  }

  /** A sentence about the files whose last upload failed. Each is reported once. */
  takeFailures(): string | undefined {
    const failures = [...this.#failures];
    this.#failures.clear();
    if (failures.length === 0) return undefined;
    const paths = failures.map(([path]) => path);
    return `${formatPaths(paths, FAILURES_MAX)} did not reach the bucket: ${failures[0]?.[1]}.`;
  }
}
