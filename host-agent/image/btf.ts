// Reads the description of its own C types that Linux carries in its `.BTF` section.

const [INT, ARRAY, STRUCT, UNION, ENUM, TYPEDEF, VOLATILE, CONST] = [1, 3, 4, 5, 6, 8, 9, 10];
const [FUNCTION_TYPE, VARIABLE, SECTION, TAG, WIDE_ENUM] = [13, 14, 15, 17, 19];
const TYPE_BYTES = 12;
const MEMBER_BYTES = 12;
const VALUE_BYTES = 8;
/** What follows a type's own record: bytes once, and bytes for each of its items. */
const TRAILERS: Record<number, [once: number, each: number]> = {
  [INT]: [4, 0],
  [ARRAY]: [12, 0],
  [STRUCT]: [0, MEMBER_BYTES],
  [UNION]: [0, MEMBER_BYTES],
  [ENUM]: [0, VALUE_BYTES],
  [FUNCTION_TYPE]: [0, 8],
  [VARIABLE]: [4, 0],
  [SECTION]: [0, 12],
  [TAG]: [4, 0],
  [WIDE_ENUM]: [0, 12],
};

interface Type {
  nameAt: number;
  kind: number;
  items: number;
  /** A size, or the id of another type, depending on the kind. */
  sizeOrType: number;
  trailerAt: number;
}

export interface Member {
  offset: number;
  /** For an array. */
  length: number;
}

export class Btf {
  readonly #bytes: Buffer;
  readonly #stringsAt: number;
  /** Ids count from 1. */
  readonly #types: Type[] = [];

  constructor(bytes: Buffer) {
    const headerBytes = bytes.readUInt32LE(4);
    const start = headerBytes + bytes.readUInt32LE(8);
    this.#bytes = bytes;
    this.#stringsAt = headerBytes + bytes.readUInt32LE(16);
    for (let at = start; at < start + bytes.readUInt32LE(12); ) {
      const [items, kind] = [bytes.readUInt16LE(at + 4), bytes.readUInt8(at + 7) & 0x1f];
      const [once, each] = TRAILERS[kind] ?? [0, 0];
      const [nameAt, sizeOrType] = [bytes.readUInt32LE(at), bytes.readUInt32LE(at + 8)];
      this.#types.push({ nameAt, kind, items, sizeOrType, trailerAt: at + TYPE_BYTES });
      at += TYPE_BYTES + once + each * items;
    }
  }

  sizeOf(struct: string): number {
    return this.#struct(struct).sizeOrType;
  }

  member(struct: string, name: string): Member {
    return this.#find(this.#struct(struct), name) ?? missing(`member ${struct}.${name}`);
  }

  constant(name: string): number {
    for (const { items, trailerAt } of this.#types.filter(({ kind }) => kind === ENUM)) {
      for (let at = trailerAt; at < trailerAt + items * VALUE_BYTES; at += VALUE_BYTES) {
        if (this.#name(this.#bytes.readUInt32LE(at)) === name) return this.#bytes.readUInt32LE(at + 4);
      }
    }
    return missing(`constant ${name}`);
  }

  #struct(name: string): Type {
    const found = this.#types.find(({ kind, nameAt }) => kind === STRUCT && this.#name(nameAt) === name);
    return found ?? missing(`struct ${name}`);
  }

  /** Looks inside members that have no name, as C does. */
  #find({ items, trailerAt }: Type, name: string): Member | undefined {
    for (let at = trailerAt; at < trailerAt + items * MEMBER_BYTES; at += MEMBER_BYTES) {
      const own = this.#name(this.#bytes.readUInt32LE(at));
      if (own !== name && own !== '') continue;
      const type = this.#resolve(this.#bytes.readUInt32LE(at + 4));
      const offset = this.#bytes.readUIntLE(at + 8, 3) / 8;
      if (own) return { offset, length: type.kind === ARRAY ? this.#bytes.readUInt32LE(type.trailerAt + 8) : 1 };
      const inner = type.kind === STRUCT || type.kind === UNION ? this.#find(type, name) : undefined;
      if (inner) return { ...inner, offset: offset + inner.offset };
    }
    return undefined;
  }

  #resolve(id: number): Type {
    const type = this.#types[id - 1] ?? missing(`type ${id}`);
    return [TYPEDEF, VOLATILE, CONST].includes(type.kind) ? this.#resolve(type.sizeOrType) : type;
  }

  #name(offset: number): string {
    return cString(this.#bytes, this.#stringsAt + offset);
  }
}

export function cString(bytes: Buffer, at: number): string {
  return bytes.toString('latin1', at, bytes.indexOf(0, at));
}

export function missing(what: string): never {
  throw new Error(`The guest's kernel has no ${what}, so Torpor cannot find its free memory.`);
}
