// A volume's content is always its committed snapshot plus the layers and captures here. Files are removed only after
// a record that no longer needs them is durable, and a capture enters the record only after its files are.
import { dirname } from 'node:path';
import { TorporError } from '../shared/errors.ts';
import { log } from '../shared/log.ts';
import type { Capture, FreeSpace } from '../shared/protocols/storage/storage.ts';
import { type Cold, type VolumeRecord, writeRecord } from '../shared/protocols/storage/volume-record.ts';
import { InFlight, Serial } from '../shared/serial.ts';
import type { SnapshotRef } from '../shared/snapshots/ref.ts';
import type { ReadAt } from '../shared/snapshots/snapshot-writer.ts';
import { diskLoss, syncPath } from '../shared/system/local-file.ts';
import { Undo } from '../shared/undo.ts';
import type { ByteRange } from '../shared/units.ts';
import { capturePaths, checkSaved, removeCaptureFiles, SealedCapture } from './captures.ts';
import { Disk } from './disk.ts';
import { Layer } from './layer.ts';
import { LossMarks } from './loss-marks.ts';

export interface Recovered {
  /** The uncommitted layers, oldest first. */
  layers: Layer[];
  marks: LossMarks;
}

/** Removes what a crash left half-done in a volume's folder, and gives the rest. */
export async function recoverLayers(dir: string, spareDir: string, record: VolumeRecord): Promise<Recovered> {
  await removeCaptureFiles(dir, (id) => !record.captures.some((capture) => capture.id === id));
  const marks = await LossMarks.load(dir, spareDir);
  return Undo.onFailure(async (undo) => {
    undo.add(() => marks.close());
    const layers = await Layer.loadAll(dir, marks);
    for (const layer of layers) if (layer.number <= record.committedLayer) await layer.remove();
    return { layers: layers.filter((layer) => layer.number > record.committedLayer), marks };
  });
}

/** What a volume has that the bucket does not, in a folder that another server can take over. */
export class LocalChanges {
  readonly disk: Disk;
  readonly #dir: string;
  readonly #record: Omit<VolumeRecord, 'captures'>;
  readonly #marks: LossMarks;
  readonly #earlierLoss: Error | undefined;
  readonly #saves = new Serial();
  readonly #syncs = new Serial();
  readonly #removals = new InFlight();
  /** Files that a commit has made obsolete. They are removed after the next save. */
  readonly #superseded: { layers: Layer[]; captures: SealedCapture[] }[] = [];
  #captures: SealedCapture[];
  #begunId: number | undefined;
  #isRecorded = false;
  #isClosed = false;

  constructor(dir: string, { captures, ...record }: VolumeRecord, { layers, marks }: Recovered, beneath: ReadAt) {
    this.#dir = dir;
    this.#record = record;
    this.#marks = marks;
    this.#earlierLoss = this.loss;
    this.#captures = captures.map((capture) => new SealedCapture(dir, capture));
    for (const capture of this.#captures) capture.isDurable = true;
    const nextLayer = Math.max(this.#lastSealedLayer, layers.at(-1)?.number ?? 0) + 1;
    this.disk = new Disk({
      dir,
      bytes: record.diskBytes,
      layers,
      nextLayer,
      beneath,
      marks,
      earlierLoss: this.#earlierLoss,
      recorded: () => this.recorded(),
    });
  }

  get cold(): Cold | undefined {
    return this.#record.cold;
  }

  /** Set while the disk depends on a layer that the host's disk failed to store, under this server or an earlier one. */
  get loss(): Error | undefined {
    const isLost = this.#marks.hasAnyAfter(this.#record.committedLayer);
    return isLost ? diskLoss('some of what this guest wrote to its own disk is gone') : undefined;
  }

  /** Sealed and not committed, oldest first. */
  get captures(): readonly SealedCapture[] {
    return this.#captures;
  }

  capturesUpTo(last: SealedCapture): SealedCapture[] {
    return this.#captures.slice(0, this.#captures.indexOf(last) + 1);
  }

  get diskChanged(): boolean {
    return this.disk.wasWrittenAfter(this.#lastSealedLayer);
  }

  /**
   * Resolves once recovery would find every write. That includes saving a commit, since its layers are no longer
   * flushed.
   */
  async recorded(): Promise<void> {
    if (!this.#isRecorded || this.#superseded.length > 0) await this.save();
  }

  /** Adds to the shared lineages that the volume cites. It is durable after `save`. */
  cite(lineages: string[]): void {
    this.#record.sharedLineages = [...new Set([...(this.#record.sharedLineages ?? []), ...lineages])];
  }

  async growDisk(bytes: number): Promise<void> {
    this.#record.diskBytes = Math.max(this.#record.diskBytes, bytes);
    await this.save();
    this.disk.bytes = Math.max(this.disk.bytes, bytes);
  }

  /** An earlier capture that was never sealed is given up. */
  async beginCapture(): Promise<Capture> {
    // Captures from before the loss are whole, since they were synced with their layers before they were recorded.
    if (this.#earlierLoss) throw this.#earlierLoss;
    const abandoned = this.#begunId;
    const id = this.#record.nextCaptureId++;
    this.#begunId = id;
    this.disk.watchWrites();
    if (abandoned !== undefined) await removeCaptureFiles(this.#dir, (other) => other === abandoned);
    return capturePaths(this.#dir, id);
  }

  /** Waits for no disk: the capture becomes durable in the background. */
  async sealCapture(id: number, memoryRanges: ByteRange[], memoryBytes: number, told?: FreeSpace): Promise<void> {
    if (this.#captures.at(-1)?.record.id === id) return;
    if (id !== this.#begunId) throw new TorporError('not_found', `Capture ${id} is not in the making.`);
    const memoryPages = await checkSaved(capturePaths(this.#dir, id), memoryRanges, memoryBytes);
    const { layer: lastLayer, free: diskPages } = await this.disk.seal(told?.diskPages);
    const free = told && { ...told, diskPages };
    this.#captures = [...this.#captures, new SealedCapture(this.#dir, { id, memoryPages, lastLayer, free })];
    this.#begunId = undefined;
    this.#syncCaptures().catch((error: unknown) => log.warn('could not sync a capture', { dir: this.#dir, error }));
  }

  /** Drops `capture` and all earlier changes, which `ref` now holds. Takes effect at once, and is durable after `save`. */
  commit(capture: SealedCapture, ref: SnapshotRef): void {
    const count = this.#captures.indexOf(capture) + 1;
    const layers = this.disk.dropUpTo(capture.record.lastLayer);
    this.#superseded.push({ layers, captures: this.#captures.slice(0, count) });
    this.#captures = this.#captures.slice(count);
    this.#record.committed = ref;
    this.#record.committedLayer = capture.record.lastLayer;
    this.#record.cold = undefined;
  }

  /** Drops the captures and keeps their layers. Takes effect at once, and is durable after `save`. */
  makeCold(cold: Cold): void {
    this.#superseded.push({ layers: [], captures: this.#captures });
    this.#captures = [];
    this.#record.cold = cold;
  }

  save(): Promise<void> {
    return this.#saves.run(async () => {
      // The folder may belong to a new volume of the same name by now.
      if (this.#isClosed) throw new TorporError('wrong_state', 'The volume was detached.');
      const supersededCount = this.#superseded.length;
      const captures = this.#captures.filter((capture) => capture.isDurable).map((capture) => capture.record);
      await writeRecord(this.#dir, { ...this.#record, captures });
      if (!this.#isRecorded) await syncPath(dirname(this.#dir));
      this.#isRecorded = true;
      for (const { layers, captures } of this.#superseded.splice(0, supersededCount)) {
        this.#removals.track(this.#remove(layers, captures)).catch((error: unknown) => {
          log.warn('could not remove committed changes', { dir: this.#dir, error });
        });
      }
    });
  }

  /** Makes everything durable. */
  async flush(): Promise<void> {
    await this.disk.flushOrFail();
    await this.#syncCaptures();
  }

  /** Closes every file and leaves the folder as it is. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await this.disk.close();
    await this.#syncs.run(() => {});
    await this.#saves.run(() => this.#removals.settled());
    const files = [...this.#captures, ...this.#superseded.flatMap((files) => [...files.layers, ...files.captures])];
    await Promise.all([...files, this.#marks].map((file) => file.close()));
  }

  get #lastSealedLayer(): number {
    return this.#captures.at(-1)?.record.lastLayer ?? this.#record.committedLayer;
  }

  /** Oldest first, since a capture is of no use without those before it. */
  #syncCaptures(): Promise<void> {
    return this.#syncs.run(async () => {
      for (const capture of this.#captures) {
        if (this.#isClosed) return;
        if (capture.isDurable || !this.#captures.includes(capture)) continue;
        await capture.sync();
        for (const layer of this.disk.layersUpTo(capture.record.lastLayer)) await layer.flush();
        capture.isDurable = true;
        if (!this.#isClosed) await this.save();
      }
    });
  }

  async #remove(layers: Layer[], captures: SealedCapture[]): Promise<void> {
    if (layers.length > 0) await this.disk.readsEnded();
    for (const layer of layers) await layer.remove();
    for (const capture of captures) await capture.close();
    await removeCaptureFiles(this.#dir, (id) => captures.some((capture) => capture.record.id === id));
  }
}
