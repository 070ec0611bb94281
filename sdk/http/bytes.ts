import { KIB } from '../../shared/units.ts';
import type { Content } from '../types.ts';
import { onAbort } from './wait.ts';

/** Node's codec is many times faster than `btoa` and `atob`. */
const NodeBuffer: typeof Buffer | undefined = globalThis.Buffer;
const ARGUMENTS_MAX = 8 * KIB;

export const utf8 = (text: string): Uint8Array => new TextEncoder().encode(text);

/** A decoder that leaves a leading BOM in the text, as it is in the bytes. */
export const utf8Decoder = (): InstanceType<typeof TextDecoder> => new TextDecoder('utf-8', { ignoreBOM: true });

export function toBase64(bytes: Uint8Array): string {
  if (NodeBuffer) return NodeBuffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString('base64');
  return btoa([...splitBytes(bytes, ARGUMENTS_MAX)].map((piece) => String.fromCharCode(...piece)).join(''));
}

export function fromBase64(text: string): Uint8Array {
  return NodeBuffer?.from(text, 'base64') ?? Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}

export function* splitBytes(bytes: Uint8Array, maxBytes: number): Generator<Uint8Array> {
  for (let at = 0; at < bytes.length; at += maxBytes) yield bytes.subarray(at, at + maxBytes);
}

export function concatBytes(pieces: readonly Uint8Array[]): Uint8Array {
  const whole = new Uint8Array(pieces.reduce((sum, { length }) => sum + length, 0));
  let at = 0;
  for (const piece of pieces) {
    whole.set(piece, at);
    at += piece.length;
  }
  return whole;
}

export async function allBytes(pieces: AsyncIterable<Uint8Array>): Promise<Uint8Array> {
  const all: Uint8Array[] = [];
  for await (const piece of pieces) all.push(piece);
  return concatBytes(all);
}

/** An abort cancels a web stream at once, and closes an iterator at its next piece. It never looks like the end. */
export async function* piecesOf(content: Content, signal?: AbortSignal): AsyncGenerator<Uint8Array> {
  if (typeof content === 'string') return yield utf8(content);
  if (content instanceof Uint8Array) return yield content;
  if (content instanceof Blob) return yield* piecesOf(content.stream(), signal);
  if (!(content instanceof ReadableStream)) {
    for await (const piece of content) {
      signal?.throwIfAborted();
      yield* piecesOf(piece);
    }
    return;
  }
  // Not every browser can iterate a stream.
  const reader = content.getReader();
  // A stream that has failed has thrown already.
  const cancel = (): void => void reader.cancel().catch(() => {});
  const unlisten = onAbort(signal, cancel);
  try {
    for (let next = await reader.read(); !next.done; next = await reader.read()) yield next.value;
    signal?.throwIfAborted();
  } finally {
    unlisten();
    cancel();
  }
}

export function streamOf(pieces: AsyncGenerator<Uint8Array>): ReadableStream<Uint8Array> {
  return new ReadableStream<Uint8Array>(
    {
      async pull(controller) {
        const next = await pieces.next();
        if (next.done) controller.close();
        else controller.enqueue(next.value);
      },
      cancel: () => void pieces.return(undefined),
    },
    { highWaterMark: 0 },
  );
}
