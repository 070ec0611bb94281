// A sandbox token is a key for one sandbox, to hand to whatever works in it. It cannot change what confines it.
import type { Table } from '../../../shared/aws/table.ts';
import { TorporError } from '../../../shared/errors.ts';
import { isEndingOrEnded } from '../../../shared/lifecycle.ts';
import type { SandboxItem } from '../../../shared/store/sandbox-item.ts';
import { changeSandbox, getSandbox } from '../../../shared/store/sandboxes.ts';
import { timestamp } from '../../../shared/time.ts';
import type { NewToken, TokenView } from '../../../shared/wire/network.ts';
import type { Actor, Caller } from '../caller.ts';
import { stableSecret } from '../idempotency/attempt.ts';
import { wrongState } from '../sandboxes/lookup.ts';
import { hashOf, matches } from '../secret-hash.ts';

const PREFIX = 'skp_sb_';
const FORMAT = /^skp_sb_([0-9a-z]{26})_[\w-]{43}$/;
const HINT_CHARS = 4;

/** Who a live token is. It is read on every call, so revoking one works at once. */
export async function authenticateToken(table: Table, secret: string): Promise<Actor | undefined> {
  const ulid = FORMAT.exec(secret)?.[1];
  const item = ulid ? await getSandbox(table, `sb-${ulid}`) : undefined;
  if (!item?.access_token || !matches(secret, item.access_token.hash)) return undefined;
  const { id: sandbox_id, account_id, access_token } = item;
  return { kind: 'token', id: `token-${ulid}`, account_id, sandbox_id, token_hash: access_token.hash };
}

export function tokenView({ access_token: token }: SandboxItem): TokenView {
  return {
    enabled: token !== undefined,
    token_hint: token?.hint,
    created_at: timestamp(token?.created_at),
    rotated_at: timestamp(token?.rotated_at),
  };
}

export async function issueToken(caller: Caller, seen: SandboxItem, how: 'first' | 'rotate'): Promise<NewToken> {
  const token = `${PREFIX}${seen.id.slice('sb-'.length)}_${stableSecret(caller)}`;
  const [hash, hint] = [hashOf(token), `${PREFIX}...${token.slice(-HINT_CHARS)}`];
  const item = await changeSandbox(caller.table, seen, (newest) => {
    const old = newest.access_token;
    if (old?.hash === hash) return undefined;
    if (isEndingOrEnded(newest.status)) throw wrongState(newest, 'give it a token');
    if (old && how === 'first') throw new TorporError('conflict', 'The sandbox has a token. Rotate or delete it.');
    if (!old && how === 'rotate') throw new TorporError('not_found', 'The sandbox has no token to rotate.');
    const now = Date.now();
    return { access_token: { hash, hint, created_at: old?.created_at ?? now, rotated_at: old && now } };
  });
  return { ...tokenView(item), token };
}

export async function revokeToken({ table }: Caller, seen: SandboxItem): Promise<TokenView> {
  return tokenView(await changeSandbox(table, seen, ({ access_token }) => access_token && { access_token: undefined }));
}
