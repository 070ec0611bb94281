import { createHash, createHmac } from 'node:crypto';
import { addAbortListener } from 'node:events';
import { Agent, type IncomingMessage, request } from 'node:http';
import { isIP, type Socket } from 'node:net';
import type { Readable } from 'node:stream';
import { connect as connectTls } from 'node:tls';
import { SignatureV4 } from '@smithy/signature-v4';
import { type Dial, hostOf } from '../network/dial.ts';
import { scaled } from '../timeouts.ts';
import { MINUTE_MS, SECOND_MS } from '../units.ts';
import type { DiskConfig } from '../wire/disks.ts';

export interface StoreKeys {
  accessKeyId: string;
  secretAccessKey: string;
  sessionToken?: string;
}

export interface StoreRequest {
  method: string;
  /** Absent for the bucket itself. */
  key?: string;
  query?: Record<string, string>;
  /** In lower case. A streamed body needs its `content-length`. */
  headers?: Record<string, string>;
  body?: Buffer | Readable;
  /** The key to copy from. */
  source?: string;
  signal: AbortSignal;
}

const CONNECT_TIMEOUT_MS = scaled(10 * SECOND_MS);
const SILENCE_TIMEOUT_MS = scaled(2 * MINUTE_MS);
/** Shorter than stores keep an idle connection. */
const IDLE_MS = 4 * SECOND_MS;

const noAnswer = (): Error => Object.assign(new Error('No answer.'), { code: 'ETIMEDOUT' });

type Bytes = string | ArrayBuffer | ArrayBufferView;

function bytesOf(data: Bytes): string | Uint8Array {
  if (typeof data === 'string') return data;
  return ArrayBuffer.isView(data)
    ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength)
    : new Uint8Array(data);
}

/** Node's hashes, in the shape that the signer takes. */
class Sha256 {
  readonly #hash: { update(data: string | Uint8Array): unknown; digest(): Buffer };

  constructor(secret?: Bytes) {
    this.#hash = secret ? createHmac('sha256', bytesOf(secret)) : createHash('sha256');
  }

  update(data: Bytes): void {
    this.#hash.update(bytesOf(data));
  }

  async digest(): Promise<Uint8Array> {
    return this.#hash.digest();
  }
}

/** As Signature Version 4 wants it, so that what is sent is what was signed. */
function encoded(text: string): string {
  return encodeURIComponent(text).replace(/[!'()*]/g, (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`);
}

const encodedPath = (path: string): string => path.split('/').map(encoded).join('/');

export function regionOf({ region, endpoint }: DiskConfig): string {
  return region || /[.-]([a-z]{2}(?:-[a-z]+)+-\d+)\.amazonaws\.com/.exec(endpoint)?.[1] || 'us-east-1';
}

/** Where a bucket's requests go. `host` is a name or a bare address, and `path` is empty or begins with a slash. */
export function addressOf(config: DiskConfig): { url: URL; host: string; port: number; path: string } {
  const url = new URL(config.endpoint);
  const bare = hostOf(url);
  // A name with a dot or a capital makes no host name that a certificate covers.
  const inHost = !config.use_path_style && !isIP(bare) && bare.includes('.') && /^[a-z0-9-]{3,63}$/.test(config.bucket);
  if (inHost) url.hostname = `${config.bucket}.${bare}`;
  return {
    url,
    host: inHost ? url.hostname : bare,
    port: Number(url.port || (url.protocol === 'https:' ? 443 : 80)),
    path: `${url.pathname.replace(/\/$/, '')}${inHost ? '' : `/${config.bucket}`}`,
  };
}

/** Node gives an agent all of a request's options except its `signal`. */
interface DialOptions {
  dialSignal: AbortSignal;
}

/** A dial ends with its request, so a limit on requests is one on descriptors too. */
async function dialWithin(signal: AbortSignal, dial: (signal: AbortSignal) => Promise<Socket>): Promise<Socket> {
  signal.throwIfAborted();
  const end = new AbortController();
  const listener = addAbortListener(signal, () => end.abort(signal.reason));
  const timer = setTimeout(() => end.abort(noAnswer()), CONNECT_TIMEOUT_MS);
  try {
    return await dial(end.signal);
  } finally {
    clearTimeout(timer);
    listener[Symbol.dispose]();
  }
}

/** Signed requests to one bucket. It follows no redirect, and connects only through `dial`. */
export class Store {
  readonly #config: DiskConfig;
  readonly #address: ReturnType<typeof addressOf>;
  readonly #agent = new Agent({ keepAlive: true, timeout: IDLE_MS });

  constructor(config: DiskConfig, dial: Dial) {
    this.#config = config;
    this.#address = addressOf(config);
    const { url, host, port } = this.#address;
    const open = async ({ dialSignal }: DialOptions): Promise<Socket> => {
      const socket = await dialWithin(dialSignal, (signal) => dial(host, port, signal));
      socket.allowHalfOpen = false;
      return url.protocol === 'https:' ? connectTls({ socket, host, servername: isIP(host) ? '' : host }) : socket;
    };
    const createConnection = (options: DialOptions, done: (error: unknown, socket?: Socket) => void): void =>
      void open(options).then((socket) => done(null, socket), done);
    Object.assign(this.#agent, { createConnection });
  }

  /** Gives whatever the store answers. The caller reads or destroys that. */
  async send(keys: StoreKeys, ask: StoreRequest): Promise<IncomingMessage> {
    const { method, query = {}, body, signal } = ask;
    const { url, path: base } = this.#address;
    const path = ask.key === undefined ? base || '/' : `${base}/${encodedPath(ask.key)}`;
    const headers: Record<string, string> = { ...ask.headers, host: url.host };
    if (Buffer.isBuffer(body)) headers['content-length'] = `${body.length}`;
    else if (body) headers['x-amz-content-sha256'] = 'UNSIGNED-PAYLOAD';
    if (ask.source !== undefined) headers['x-amz-copy-source'] = encodedPath(`/${this.#config.bucket}/${ask.source}`);
    const region = regionOf(this.#config);
    const signer = new SignatureV4({ service: 's3', region, credentials: keys, sha256: Sha256, uriEscapePath: false });
    const { protocol, hostname } = url;
    const signed = await signer.sign({ method, protocol, hostname, path, query, headers, body });
    const search = Object.entries(query).map(([name, value]) => `${encoded(name)}=${encoded(value)}`);

    return new Promise((resolve, reject) => {
      const target = search.length > 0 ? `${path}?${search.join('&')}` : path;
      const options = {
        method,
        path: target,
        headers: signed.headers,
        timeout: SILENCE_TIMEOUT_MS,
        dialSignal: signal,
      };
      const outgoing = request({ ...options, agent: this.#agent, signal });
      outgoing.on('timeout', () => outgoing.destroy(noAnswer()));
      outgoing.on('error', reject).once('close', () => reject(new Error('The store closed the connection.')));
      outgoing.once('response', (answer) => {
        // A refusal can come before the whole body has gone, and then the rest is not wanted.
        answer.once('close', () => outgoing.writableEnded || outgoing.destroy());
        // It can fail before anyone reads it, and whoever then does gets the error.
        resolve(answer.on('error', () => {}));
      });
      if (!body || Buffer.isBuffer(body)) outgoing.end(body);
      else body.pipe(outgoing);
    });
  }

  close(): void {
    this.#agent.destroy();
  }
}
