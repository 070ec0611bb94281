import { posix } from 'node:path';
import { mapLimit } from '../../shared/async.ts';
import { documentIn } from '../../shared/buckets/answers.ts';
import { blocksOf, textOf } from '../../shared/buckets/xml.ts';
import { TorporError } from '../../shared/errors.ts';
import { type Copy, FILES_AT_ONCE, FOLDER_TYPE, S_IFLNK, S_IFMT, SkipEntry, skipIfHuge } from './copy.ts';
import { keyProblem } from './keys.ts';

async function* pagesOf(copy: Copy, prefix: string): AsyncGenerator<string[]> {
  let query: Record<string, string> = { 'list-type': '2', prefix };
  for (;;) {
    const request = { method: 'GET', query, signal: copy.signal };
    const xml = await copy.withRetries(() => copy.client.send(request).then(documentIn));
    const keys = blocksOf(xml, 'Contents').map((object) => textOf(object, 'Key') ?? '');
    if (keys.length === 0) copy.count();
    yield keys;
    if (textOf(xml, 'IsTruncated') !== 'true') return;
    const token = textOf(xml, 'NextContinuationToken');
    if (!token || token === query['continuation-token']) throw new Error("the store's listing does not go on");
    query = { ...query, 'continuation-token': token };
  }
}

async function fetchObject(copy: Copy, key: string, path: string): Promise<void> {
  const answer = await copy.client.send({ method: 'GET', key, signal: copy.signal });
  try {
    const { headers } = answer;
    const mode = Number(/^\d{1,6}$/.exec(`${headers['x-amz-meta-mode']}`)?.[0] ?? 0);
    if (headers['content-type']?.startsWith(FOLDER_TYPE)) return await copy.guest.makeDirectory(path, copy.owner);
    if ((mode & S_IFMT) === S_IFLNK) throw new SkipEntry('It is a symlink.');
    skipIfHuge(Number(headers['content-length']));
    copy.copied(await copy.guest.writeFile(path, answer, { mode: mode & 0o777 || undefined, user: copy.owner }));
  } finally {
    answer.destroy();
  }
}

/** Each file is replaced whole or not at all. Files that the bucket lacks stay. */
export async function copyIn(copy: Copy, prefix: string, folder: string): Promise<void> {
  let isEmpty = true;
  for await (const keys of pagesOf(copy, prefix)) {
    if (isEmpty && (keys.length > 0 || prefix === '')) await copy.guest.makeDirectory(folder, copy.owner);
    isEmpty &&= keys.length === 0;
    await mapLimit(keys, FILES_AT_ONCE, (key) => {
      const name = key.slice(prefix.length);
      return copy.entry(name, async () => {
        const problem = key.startsWith(prefix) ? keyProblem(prefix, name) : 'is outside the folder';
        if (problem) throw new SkipEntry(`Its key ${problem}.`);
        const path = posix.join(folder, name);
        if (key.endsWith('/')) await copy.guest.makeDirectory(path, copy.owner);
        else await copy.withRetries(() => fetchObject(copy, key, path));
      });
    });
  }
  if (isEmpty && prefix) throw new TorporError('not_found', `the bucket has nothing under ${prefix}`);
}
