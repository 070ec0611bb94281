import { notImplemented, TorporError } from '../../../shared/errors.ts';

const SANDBOX = '/v1/sandboxes/[^/]+';

/** CreateOS features that Torpor lacks, by the paths that belong to them. */
const MISSING: Record<string, string[]> = {
  'directory checkpoints': [`${SANDBOX}/checkpoints`],
  'desktop control': [`${SANDBOX}/computer`],
  'WireGuard devices': ['/v1/devices'],
};

/** The answer for a path that no route serves. */
export function noSuchRoute(method: string, path: string): TorporError {
  const isUnder = (prefix: string): boolean => new RegExp(`^${prefix}(/|$)`).test(path);
  const feature = Object.keys(MISSING).find((name) => MISSING[name]?.some(isUnder));
  if (feature) return notImplemented(feature);
  return new TorporError('not_found', `There is no route ${method} ${path.slice(0, 200)}. See /openapi.json.`);
}
