import { inspect } from 'node:util';
import { OPERATOR_ACCOUNT_ID } from '../../functions/control/store/accounts.ts';

export const ACCOUNT = OPERATOR_ACCOUNT_ID;
export const SECRET = 'hunter2';

function holds(value, text) {
  if (value instanceof Uint8Array) return Buffer.from(value).includes(text);
  if (typeof value !== 'object' || value === null) return inspect(value, { maxStringLength: null }).includes(text);
  return Object.values(value).some((member) => holds(member, text));
}

/** The kinds of item that hold the secret in clear, once for each such item. */
export async function leaks(world) {
  const items = (await world.scan()).filter((item) => holds(item, SECRET));
  return items.map(({ pk, sk }) => (pk.endsWith('#TRIGGERS') ? 'TRIGGER' : sk)).sort();
}
