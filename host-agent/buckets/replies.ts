// Rewrites a store's answers for the guest, so that they reveal nothing outside the mount.
import type { IncomingMessage, OutgoingHttpHeaders } from 'node:http';
import { causeOf, StoreRefusal } from '../../shared/buckets/answers.ts';
import { element, withTexts } from '../../shared/buckets/xml.ts';
import type { Mount } from '../../shared/store/disks.ts';
import { Denial, OBJECT_HEADER } from './requests.ts';

const ANSWER_HEADER = /^(etag|last-modified|accept-ranges|content-(length|range)|x-amz-checksum-\w+)$/;
const KEY_ELEMENTS = ['Key', 'Prefix'];
const MARKER_ELEMENTS = ['Marker', 'NextMarker', 'StartAfter'];
const BUCKET_ELEMENTS = ['Name', 'Bucket'];
/** These may quote a URL or a principal. */
const WITHHELD_ELEMENTS = ['Location', 'Message', 'ID', 'DisplayName'];

export function objectHeaders({ headers }: IncomingMessage): OutgoingHttpHeaders {
  const passed = Object.entries(headers).filter(([name]) => OBJECT_HEADER.test(name) || ANSWER_HEADER.test(name));
  return Object.fromEntries(passed);
}

/** A store's document in the guest's terms. One that names a key outside the mount is withheld whole. */
export function documentFor({ id, prefix }: Mount, xml: string): string {
  return withTexts(
    xml,
    [...KEY_ELEMENTS, ...MARKER_ELEMENTS, ...BUCKET_ELEMENTS, ...WITHHELD_ELEMENTS],
    (text, name) => {
      if (BUCKET_ELEMENTS.includes(name)) return id;
      if (WITHHELD_ELEMENTS.includes(name) || text === '') return '';
      if (!text.startsWith(prefix)) throw new Denial('The store listed a key outside the mount.', 502, 'InternalError');
      return text.slice(prefix.length);
    },
  );
}

/** s3fs tries again after a 503. The cause may name the store or the platform's services, so it is for the owner. */
function denialFor(error: unknown): Denial {
  if (error instanceof Denial) return error;
  if (!(error instanceof StoreRefusal)) return new Denial('The store cannot be reached.', 503, 'ServiceUnavailable');
  const status = error.status >= 500 ? 503 : error.status >= 400 ? error.status : 502;
  return new Denial(`The request failed: ${causeOf(error)}.`, status, error.code ?? 'Unknown');
}

export function errorFor(error: unknown): { status: number; xml: string } {
  const { status, code, message } = denialFor(error);
  return { status, xml: `<Error>${element('Code', code)}${element('Message', message)}</Error>` };
}
