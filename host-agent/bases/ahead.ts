// Chooses the bases that a host gets ready before anyone asks for them.
import { mkdir, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { DEFAULT_SHAPE, SHAPES, type Shape } from '../../shared/catalog.ts';
import { log } from '../../shared/log.ts';
import { unlessAbsent } from '../../shared/system/local-file.ts';
import { DAY_MS } from '../../shared/units.ts';
import type { Size } from '../sandbox/machine.ts';

export const BASES_SETTING = 'TORPOR_HOST_BASES';

const USE_REMEMBERED_MS = 14 * DAY_MS;

/** `used` stands for the default shape and those that sandboxes on this host were lately created with. */
export type BasesChoice = 'none' | 'used' | 'all' | Shape[];

export function parseBasesChoice(text: string): BasesChoice {
  if (text === 'none' || text === 'used' || text === 'all') return text;
  return text.split(',').map((id) => {
    const shape = SHAPES.find((each) => each.id === id.trim());
    if (shape) return shape;
    throw new Error(`${BASES_SETTING} must be none, used, all or a list of shapes, and "${id}" is no shape.`);
  });
}

/** Shapes that differ only in their CPU quota share a base. */
export function sizeName({ vcpu, memMib }: Size): string {
  return `${vcpu}-${memMib}`;
}

/** When each size was last asked for. It outlasts an upgrade, after which every base has to be built again. */
export class UsedSizes {
  readonly #dir: string;
  readonly #notedAt = new Map<string, number>();

  constructor(dataDir: string) {
    this.#dir = join(dataDir, 'used-sizes');
  }

  /** Writes at most once a day for a size. A failure only means that its next base is not built ahead. */
  async note(size: Size): Promise<void> {
    const name = sizeName(size);
    if (Date.now() - (this.#notedAt.get(name) ?? 0) < DAY_MS) return;
    this.#notedAt.set(name, Date.now());
    await mkdir(this.#dir, { recursive: true })
      .then(() => writeFile(join(this.#dir, name), ''))
      .catch((error: unknown) => log.warn('could not note a size as used', { error }));
  }

  async has(size: Size): Promise<boolean> {
    const file = await unlessAbsent(stat(join(this.#dir, sizeName(size))));
    return file !== undefined && Date.now() - file.mtimeMs < USE_REMEMBERED_MS;
  }
}

const sizeOf = ({ vcpu, mem_mib }: Shape): Size => ({ vcpu, memMib: mem_mib });

/** The chosen sizes that fit in `memoryMib`, the most likely to be asked for first. */
export async function sizesToPrepare(choice: BasesChoice, memoryMib: number, used: UsedSizes): Promise<Size[]> {
  if (choice === 'none') return [];
  const likely = SHAPES.filter(({ id }) => id === DEFAULT_SHAPE);
  for (const shape of SHAPES) if (await used.has(sizeOf(shape))) likely.push(shape);
  const shapes = choice === 'used' ? likely : choice === 'all' ? [...likely, ...SHAPES] : choice;
  const sizes = shapes.filter(({ mem_mib }) => mem_mib <= memoryMib).map(sizeOf);
  return [...new Map(sizes.map((size) => [sizeName(size), size])).values()];
}
