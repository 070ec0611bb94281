// To a guest, each mount is a bucket of its own, whose keys are those below the mount's prefix. A guest's request is
// never passed on: it is parsed, matched against the calls that are allowed, and made anew with the prefix in front.
import { createHash } from 'node:crypto';
import type { IncomingHttpHeaders } from 'node:http';
import type { StoreRequest } from '../../shared/buckets/store.ts';
import { blocksOf, element, textOf } from '../../shared/buckets/xml.ts';
import type { Mount } from '../../shared/store/disks.ts';
import { keyProblem, TOO_LONG } from './keys.ts';

/** A request that the proxy itself refuses, as an S3 error. */
export class Denial extends Error {
  readonly status: number;
  readonly code: string;

  constructor(message: string, status = 403, code = 'AccessDenied') {
    super(message);
    this.status = status;
    this.code = code;
  }
}

interface Call {
  method: string;
  on: 'bucket' | 'object';
  /** The query has all of `needs`, and beyond them only what it `takes`. */
  needs?: string[];
  takes?: string[];
  /** An `object` is streamed. The others are read whole. */
  sends?: 'object' | 'document' | 'keys';
  answers?: 'object' | 'document';
}

const KEY_PAGING = ['list-type', 'prefix', 'delimiter', 'max-keys', 'marker', 'start-after', 'continuation-token'];
const PART_PAGING = ['max-parts', 'part-number-marker'];

/** All that a guest may ask. Versions, ACLs, tags, policies and the bucket's own settings are not among them. */
const CALLS = {
  list: { method: 'GET', on: 'bucket', takes: KEY_PAGING, answers: 'document' },
  deleteMany: { method: 'POST', on: 'bucket', needs: ['delete'], sends: 'keys', answers: 'document' },
  head: { method: 'HEAD', on: 'object', answers: 'object' },
  get: { method: 'GET', on: 'object', answers: 'object' },
  put: { method: 'PUT', on: 'object', sends: 'object' },
  delete: { method: 'DELETE', on: 'object' },
  beginUpload: { method: 'POST', on: 'object', needs: ['uploads'], answers: 'document' },
  putPart: { method: 'PUT', on: 'object', needs: ['uploadId', 'partNumber'], sends: 'object' },
  listParts: { method: 'GET', on: 'object', needs: ['uploadId'], takes: PART_PAGING, answers: 'document' },
  completeUpload: { method: 'POST', on: 'object', needs: ['uploadId'], sends: 'document', answers: 'document' },
  abortUpload: { method: 'DELETE', on: 'object', needs: ['uploadId'] },
} satisfies Record<string, Call>;

export interface ParsedRequest extends Pick<Call, 'sends' | 'answers'> {
  call: keyof typeof CALLS;
  mount: Mount;
  /** The key as the guest knows it. */
  name: string;
  /** Absent if there is nothing to ask the store, and the answer is an empty 200. */
  request?: Omit<StoreRequest, 'signal'>;
}

const DELETES_MAX = 1000;
const NUMBER = /^\d{1,9}$/;
const QUERY_FORMATS: Record<string, RegExp> = {
  'list-type': /^2$/,
  'max-keys': NUMBER,
  'max-parts': NUMBER,
  'part-number-marker': NUMBER,
  partNumber: NUMBER,
  uploadId: /^(?!.*\.\.)[\w.~=+/-]{1,1024}$/,
  uploads: /^$/,
  delete: /^$/,
};
/** A client decodes a listing only if the answer says that it is encoded. */
const IGNORED_PARAMETERS = ['x-id', 'encoding-type', 'fetch-owner'];

/** Headers that describe an object. They pass in both directions. */
export const OBJECT_HEADER = /^(cache-control|content-(disposition|encoding|language|type)|expires|x-amz-meta-.+)$/;
const CONDITION_HEADER = /^(x-amz-copy-source-)?(range|if-(match|none-match|(un)?modified-since))$/;
const UPLOAD_HEADER = /^(content-md5|x-amz-metadata-directive|x-amz-checksum-\w+)$/;
const IGNORED_HEADER = /^x-amz-(date|content-sha256|security-token|user-agent|sdk-checksum-algorithm|copy-source)$/;

const malformed = (message: string): Denial => new Denial(message, 400, 'InvalidArgument');

function decoded(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    throw malformed('The request is not percent-encoded UTF-8.');
  }
}

function splitOnce(text: string, mark: string): [string, string] {
  const at = text.indexOf(mark);
  return at < 0 ? [text, ''] : [text.slice(0, at), text.slice(at + 1)];
}

function keyIn({ prefix }: Mount, name: string): string {
  const problem = name === '' ? 'is empty' : keyProblem(prefix, name);
  if (problem === TOO_LONG) throw new Denial(`The key ${problem}.`, 400, 'KeyTooLongError');
  if (problem) throw new Denial(`The key ${problem}.`);
  return prefix + name;
}

function queryIn(search: string): Map<string, string> {
  const query = new Map<string, string>();
  for (const pair of search.split('&').filter(Boolean)) {
    const [name = '', value = ''] = splitOnce(pair, '=').map(decoded);
    if (query.has(name)) throw malformed('A parameter is repeated.');
    if (!IGNORED_PARAMETERS.includes(name)) query.set(name, value);
  }
  return query;
}

function callFor(method: string, on: Call['on'], query: Map<string, string>): ParsedRequest['call'] {
  const fits = ({ needs = [], takes = [], ...call }: Call): boolean =>
    call.method === method &&
    call.on === on &&
    needs.every((name) => query.has(name)) &&
    [...query.keys()].every((name) => needs.includes(name) || takes.includes(name));
  const found = Object.entries<Call>(CALLS).find(([, call]) => fits(call));
  if (!found) throw new Denial('A sandbox may not make this call.');
  for (const [name, value] of query) {
    if (QUERY_FORMATS[name]?.test(value) === false) throw malformed(`${name} is malformed.`);
  }
  return found[0] as ParsedRequest['call'];
}

function headersIn(given: IncomingHttpHeaders): Record<string, string> {
  if (`${given['x-amz-content-sha256']}`.startsWith('STREAMING-')) {
    throw new Denial('Send the body as it is, without aws-chunked.', 501, 'NotImplemented');
  }
  const headers: Record<string, string> = {};
  for (const [name, value] of Object.entries(given)) {
    if ([OBJECT_HEADER, CONDITION_HEADER, UPLOAD_HEADER].some((kind) => kind.test(name))) {
      if (typeof value !== 'string' || /[^ -~]/.test(value)) throw malformed('A header is not ASCII.');
      if (value) headers[name] = value;
    } else if (name.startsWith('x-amz-') && !IGNORED_HEADER.test(name) && `${name}:${value}` !== 'x-amz-acl:private') {
      // An ACL could make an object public, and a lock or a storage class could cost its owner money.
      throw new Denial('A sandbox may not set ACLs, tags, locks, encryption or storage classes.');
    }
  }
  return headers;
}

function sourceIn(mount: Mount, header: string): string {
  if (/[^!-~]|\?/.test(header)) throw new Denial('A copy source must be percent-encoded, and name no version.');
  const [bucket, name] = splitOnce(decoded(header).replace(/^\//, ''), '/');
  if (bucket !== mount.id) throw new Denial('A copy must stay inside one mount.');
  return keyIn(mount, name);
}

function confineListing(mount: Mount, query: Map<string, string>): void {
  // Its last part is only the start of a name, so a lone dot is fine there.
  query.set('prefix', keyIn(mount, `${query.get('prefix') ?? ''}x`).slice(0, -1));
  for (const name of ['marker', 'start-after']) if (query.get(name)) query.set(name, mount.prefix + query.get(name));
}

/** Parses and checks a guest's request, and builds the request to the store. Throws a `Denial`. */
export function parseRequest(
  mounts: Mount[],
  asked: { method?: string; url?: string; headers: IncomingHttpHeaders },
): ParsedRequest {
  const { method = '', url = '' } = asked;
  const [path, search] = splitOnce(url, '?');
  const [bucket, encodedName] = splitOnce(path.slice(1), '/');
  const mount = mounts.find(({ id }) => id === bucket);
  if (!mount || !/^\/[!-~]*$/.test(url)) throw new Denial('No such bucket is attached to this sandbox.');
  if (mount.read_only && method !== 'GET' && method !== 'HEAD') throw new Denial('The bucket is attached read-only.');

  const [name, query] = [decoded(encodedName), queryIn(search)];
  const call = callFor(method, name === '' ? 'bucket' : 'object', query);
  const { sends, answers }: Call = CALLS[call];
  // s3fs keeps the attributes of the mount point itself under this name. They are not stored.
  if (name === '/' && (call === 'head' || call === 'delete')) throw new Denial('No such key.', 404, 'NoSuchKey');
  if (name === '/' && call === 'put') return { call, mount, name };
  if (call === 'list') confineListing(mount, query);
  const key = name === '' ? undefined : keyIn(mount, name);
  const request = { method, key, query: Object.fromEntries(query), headers: headersIn(asked.headers) };

  const source = asked.headers['x-amz-copy-source']?.toString();
  if (source !== undefined) {
    if (sends !== 'object') throw new Denial('Only an upload can be a copy.');
    return { call, mount, name, answers: 'document', request: { ...request, source: sourceIn(mount, source) } };
  }
  if (sends === 'object') {
    if (asked.headers['transfer-encoding']) throw new Denial('An upload needs a length.', 411, 'MissingContentLength');
    request.headers['content-length'] = asked.headers['content-length'] ?? '0';
  }
  return { call, mount, name, sends, answers, request };
}

/** The body and headers of a multi-object delete, written anew from the keys in the guest's. */
export function deletionOf(mount: Mount, xml: string): Pick<StoreRequest, 'body' | 'headers'> {
  const objects = blocksOf(xml, 'Object');
  if (objects.length === 0 || objects.length > DELETES_MAX) throw malformed(`Name 1 to ${DELETES_MAX} objects.`);
  const keys = objects.map((object) => {
    if (!/^\s*<Key>[^<]*<\/Key>\s*$/.test(object)) throw new Denial('An object may be named only by its key.');
    return `<Object>${element('Key', keyIn(mount, textOf(object, 'Key') ?? ''))}</Object>`;
  });
  const quiet = element('Quiet', `${textOf(xml, 'Quiet') === 'true'}`);
  const body = Buffer.from(`<Delete>${quiet}${keys.join('')}</Delete>`);
  return { body, headers: { 'content-md5': createHash('md5').update(body).digest('base64') } };
}
