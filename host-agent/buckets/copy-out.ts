import { posix } from 'node:path';
import { mapLimit } from '../../shared/async.ts';
import { documentIn } from '../../shared/buckets/answers.ts';
import type { StoreRequest } from '../../shared/buckets/store.ts';
import { element, textOf } from '../../shared/buckets/xml.ts';
import type { FileEntry } from '../../shared/protocols/guest/records.ts';
import { MIB, SECOND_MS } from '../../shared/units.ts';
import { type Copy, FILES_AT_ONCE, FOLDER_TYPE, S_IFDIR, S_IFREG, SkipEntry, skipIfHuge } from './copy.ts';
import { keyProblem } from './keys.ts';

/** A part is held in memory, so that it can be sent again. The largest file has far fewer than S3's 10,000. */
const PART_BYTES = 8 * MIB;
/** Every part's ETag is kept until the upload ends, so their length is bounded. S3's have 34 characters. */
const ETAG_MAX_CHARS = 1024;
const PAGE_ENTRIES = 1000;
const ABORT_TIMEOUT_MS = 10 * SECOND_MS;

/** Every part but the last has `PART_BYTES`. There is always one. */
async function* partsOf(body: AsyncIterable<Buffer>): AsyncGenerator<{ data: Buffer; last: boolean }> {
  let [chunks, bytes]: [Buffer[], number] = [[], 0];
  for await (const chunk of body) {
    chunks.push(chunk);
    for (bytes += chunk.length; bytes > PART_BYTES; bytes -= PART_BYTES) {
      const held = Buffer.concat(chunks);
      chunks = [held.subarray(PART_BYTES)];
      yield { data: held.subarray(0, PART_BYTES), last: false };
    }
  }
  yield { data: Buffer.concat(chunks), last: true };
}

/** A file's mode and time in s3fs's metadata headers, so that a mount shows the same values. */
function attributesOf({ mode, modified_at }: FileEntry, type: number): Record<string, string> {
  return {
    'x-amz-meta-mode': `${type | (Number.parseInt(mode, 8) & 0o777)}`,
    'x-amz-meta-mtime': `${Math.floor(Date.parse(modified_at) / SECOND_MS)}`,
  };
}

function callStore(copy: Copy, request: Omit<StoreRequest, 'signal'>): Promise<{ xml: string; etag?: string }> {
  return copy.withRetries(async () => {
    const answer = await copy.client.send({ body: Buffer.alloc(0), ...request, signal: copy.signal });
    return { xml: await documentIn(answer), etag: answer.headers.etag };
  });
}

async function beginUpload(copy: Copy, key: string, headers: Record<string, string>): Promise<string> {
  const uploadId = textOf(
    (await callStore(copy, { method: 'POST', key, headers, query: { uploads: '' } })).xml,
    'UploadId',
  );
  if (!uploadId) throw new Error('the store began no multipart upload');
  return uploadId;
}

async function abortUpload({ client }: Copy, key: string, uploadId: string): Promise<void> {
  const signal = AbortSignal.timeout(ABORT_TIMEOUT_MS);
  // If this fails too, the parts stay until the bucket's own rules remove them.
  await client
    .send({ method: 'DELETE', key, query: { uploadId }, signal })
    .then(documentIn)
    .catch(() => {});
}

async function sendFile(copy: Copy, file: FileEntry, key: string): Promise<void> {
  const headers = attributesOf(file, S_IFREG);
  const { size = 0, body } = await copy.guest.readFile(file.path);
  const parts: string[] = [];
  let [uploadId, bytes] = ['', 0];
  try {
    skipIfHuge(size);
    for await (const { data, last } of partsOf(body)) {
      bytes += data.length;
      if (last && !uploadId) {
        await callStore(copy, { method: 'PUT', key, headers, body: data });
        return copy.copied(bytes);
      }
      uploadId ||= await beginUpload(copy, key, headers);
      const partNumber = `${parts.length + 1}`;
      const { etag = '' } = await callStore(copy, { method: 'PUT', key, query: { partNumber, uploadId }, body: data });
      if (etag.length > ETAG_MAX_CHARS) throw new Error(`an ETag is longer than ${ETAG_MAX_CHARS} characters`);
      parts.push(`<Part>${element('PartNumber', partNumber)}${element('ETag', etag)}</Part>`);
    }
    const list = Buffer.from(`<CompleteMultipartUpload>${parts.join('')}</CompleteMultipartUpload>`);
    await callStore(copy, { method: 'POST', key, query: { uploadId }, body: list });
    copy.copied(bytes);
  } catch (error) {
    body.destroy();
    if (uploadId) await abortUpload(copy, key, uploadId);
    throw error;
  }
}

/** Objects that the folder lacks stay. The length of a key bounds how deep this goes. */
export async function copyOut(copy: Copy, prefix: string, root: string): Promise<void> {
  const keyOf = (name: string): string => {
    const problem = keyProblem(prefix, name);
    if (problem) throw new SkipEntry(`Its key ${problem}.`);
    return prefix + name;
  };
  /** `below` is empty or ends in a slash. Gives how many entries the folder has. */
  const walk = async (below: string): Promise<number> => {
    for (let offset = 0; ; offset += PAGE_ENTRIES) {
      const { entries, total } = await copy.guest.listDirectory(posix.join(root, below), offset, PAGE_ENTRIES);
      const files = entries.filter(({ type }) => type !== 'directory');
      await mapLimit(files, FILES_AT_ONCE, (file) =>
        copy.entry(below + file.name, async () => {
          if (file.type !== 'file')
            throw new SkipEntry(file.type === 'symlink' ? 'It is a symlink.' : 'It is no plain file.');
          await sendFile(copy, file, keyOf(below + file.name));
        }),
      );
      for (const folder of entries.filter(({ type }) => type === 'directory')) {
        const name = `${below}${folder.name}/`;
        await copy.entry(name, async () => {
          const key = keyOf(name);
          const headers = { ...attributesOf(folder, S_IFDIR), 'content-type': FOLDER_TYPE };
          if ((await walk(name)) === 0) await callStore(copy, { method: 'PUT', key, headers });
        });
      }
      if (entries.length === 0 || offset + PAGE_ENTRIES >= total) return total;
    }
  };
  await walk('');
}
