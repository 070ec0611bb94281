import type { IncomingMessage } from 'node:http';
import { invalid, TorporError } from '../errors.ts';
import { AddressRefused } from '../network/dial.ts';
import { scaled } from '../timeouts.ts';
import { SECOND_MS } from '../units.ts';
import type { DiskConfig } from '../wire/disks.ts';
import { causeOf, documentIn, StoreRefusal } from './answers.ts';
import { addressOf, regionOf, type StoreRequest } from './store.ts';

const PROBE_TIMEOUT_MS = scaled(10 * SECOND_MS);
const WRONG_REGION = /^(AuthorizationHeaderMalformed|InvalidRegion\w*|\w+Redirect|IllegalLocationConstraintException)$/;

function notAStore(config: DiskConfig, detail: string): TorporError {
  const hint = addressOf(config).path.endsWith(`/${config.bucket}`) ? '' : ', or needs use_path_style';
  return invalid('config.endpoint', `is not an S3 store${hint}: ${detail}`);
}

function explainRefusal(config: DiskConfig, prefix: string, refusal: StoreRefusal): TorporError {
  const { status, code = '', region, message } = refusal;
  if (code === 'InvalidAccessKeyId') return invalid('credentials.access_key', 'is not a key that the store knows');
  if (code === 'SignatureDoesNotMatch') return invalid('credentials.secret_key', 'is wrong for that access key');
  if (code === 'NoSuchBucket') return invalid('config.bucket', `does not exist: the store has no ${config.bucket}`);
  if (code === 'InvalidBucketName') return invalid('config.bucket', 'is not a name that the store takes');
  if (WRONG_REGION.test(code)) {
    if (region === regionOf(config)) return invalid('config.endpoint', `is not that of the bucket's region, ${region}`);
    const where = region ? `in ${region}, not` : 'not in';
    const hint = code.endsWith('Redirect') ? ". Give its own region's endpoint too" : '';
    return invalid('config.region', `is wrong: the bucket is ${where} ${regionOf(config)}${hint}`);
  }
  if (code === 'AccessDenied') {
    const what = prefix
      ? `${prefix} in the bucket`
      : 'the whole bucket. If they reach only a folder, give it as sub_path';
    return invalid('credentials', `may not list ${what}`);
  }
  if (!code) return notAStore(config, `it answered ${status}`);
  const isAboutKeys = (status === 401 || status === 403) && code !== 'RequestTimeTooSkewed';
  return isAboutKeys
    ? invalid('credentials', `were refused: ${message}`)
    : invalid('config', `does not work: ${message}`);
}

/** Lists one key below `prefix`, and throws an error that names the setting at fault if it cannot. */
export async function probe(
  config: DiskConfig,
  prefix: string,
  send: (request: StoreRequest) => Promise<IncomingMessage>,
): Promise<void> {
  const query = { 'list-type': '2', 'max-keys': '1', prefix };
  const signal = AbortSignal.timeout(PROBE_TIMEOUT_MS);
  const xml = await send({ method: 'GET', query, signal })
    .then(documentIn)
    .catch((error: unknown) => {
      if (error instanceof TorporError) throw error;
      if (error instanceof StoreRefusal) throw explainRefusal(config, prefix, error);
      if (error instanceof AddressRefused) throw invalid('config.endpoint', `is refused: ${error.message}`);
      const { host } = addressOf(config);
      const hint = host.startsWith(`${config.bucket}.`) ? '. The store may need use_path_style' : '';
      throw invalid('config.endpoint', `cannot be reached at ${host}: ${causeOf(error)}${hint}`);
    });
  if (!xml.includes('<ListBucketResult')) throw notAStore(config, 'its answer is no listing');
}
