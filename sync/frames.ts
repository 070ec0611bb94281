// A frame is the lengths of a JSON header and of a body, in four bytes each, and then the two.
import type { Writable } from 'node:stream';
import { BODY_BYTES_MAX, HEADER_BYTES_MAX, type Reply, type Request } from './protocol.ts';

const PREFIX_BYTES = 8;
export const NO_BYTES: Buffer = Buffer.alloc(0);

export function writeFrame(stream: Writable, header: Request | Reply, body: Buffer = NO_BYTES): void {
  const head = Buffer.from(`${' '.repeat(PREFIX_BYTES)}${JSON.stringify(header)}`);
  head.writeUInt32BE(head.length - PREFIX_BYTES, 0);
  head.writeUInt32BE(body.length, 4);
  stream.cork();
  stream.write(head);
  if (body.length > 0) stream.write(body);
  stream.uncork();
}

/** Holds one frame at most, however its bytes arrive. */
export class FrameReader {
  #buffer = Buffer.alloc(PREFIX_BYTES);
  #filled = 0;
  #headerBytes: number | undefined;

  /** Throws on a frame that is too large or is not JSON. */
  *push(chunk: Buffer): Generator<[header: unknown, body: Buffer]> {
    for (let at = 0; at < chunk.length; ) {
      const copied = chunk.copy(this.#buffer, this.#filled, at);
      at += copied;
      this.#filled += copied;
      if (this.#filled < this.#buffer.length) return;
      const [whole, headerBytes] = [this.#buffer, this.#headerBytes];
      this.#filled = 0;
      if (headerBytes === undefined) {
        const [header, body] = [whole.readUInt32BE(0), whole.readUInt32BE(4)];
        if (header === 0 || header > HEADER_BYTES_MAX || body > BODY_BYTES_MAX)
          throw new Error('a frame has a bad size');
        this.#headerBytes = header;
        this.#buffer = Buffer.allocUnsafe(header + body);
      } else {
        this.#headerBytes = undefined;
        this.#buffer = Buffer.alloc(PREFIX_BYTES);
        yield [JSON.parse(whole.toString('utf8', 0, headerBytes)), whole.subarray(headerBytes)];
      }
    }
  }
}
