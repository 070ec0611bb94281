import { randomInt } from 'node:crypto';
import { sideBySide } from '../../../shared/async.ts';
import type { Key, Table } from '../../../shared/aws/table.ts';
import { TorporError } from '../../../shared/errors.ts';
import { addressKey, claim, claimIfFree, nameKey, releaseClaim } from '../../../shared/store/claims.ts';
import type { Undo } from '../../../shared/undo.ts';

const ADJECTIVES = 'calm cosy dozy drowsy dreamy gentle hazy hushed idle lazy mellow placid quiet serene sleepy snug';
const ANIMALS =
  'badger bat bear chipmunk dormouse echidna frog hamster hedgehog lemur marmot newt possum snail tenrec toad';
const DRAWS_MAX = 8;

function oneOf(words: string): string {
  const list = words.split(' ');
  return list[randomInt(list.length)] as string;
}

/** At most 22 characters. A number is added once a plain pair turns out to be taken. */
function drawName(draw: number): string {
  return `${oneOf(ADJECTIVES)}-${oneOf(ANIMALS)}${draw === 0 ? '' : `-${randomInt(100_000)}`}`;
}

/** From 100.64.0.0/10, which neither the internet nor a usual VPC uses. */
function drawAddress(): string {
  return `100.${randomInt(64, 128)}.${randomInt(256)}.${randomInt(1, 255)}`;
}

/** Claims a name and an address for a sandbox that is about to be stored. */
export async function claimIdentity(
  table: Table,
  undo: Undo,
  sandbox: { id: string; accountId: string; name?: string },
): Promise<{ name: string; ip: string }> {
  const take = async (part: Undo, key: Key, how: typeof claim): Promise<boolean> => {
    const taken = await how(table, key, sandbox.id);
    if (taken) part.add(() => releaseClaim(table, key, sandbox.id));
    return taken;
  };
  // Drawing again is quicker than finding out whether a claim has lapsed.
  const takeAny = async (
    part: Undo,
    draw: (draw: number) => string,
    keyOf: (value: string) => Key,
  ): Promise<string> => {
    for (let attempt = 0; attempt < DRAWS_MAX; attempt++) {
      const value = draw(attempt);
      if (await take(part, keyOf(value), claimIfFree)) return value;
    }
    throw new TorporError('unavailable', 'No free name or address was found. Try again.');
  };
  const takeName = async (part: Undo): Promise<string> => {
    const keyOf = (name: string): Key => nameKey(sandbox.accountId, name);
    if (!sandbox.name) return takeAny(part, drawName, keyOf);
    if (await take(part, keyOf(sandbox.name), claim)) return sandbox.name;
    throw new TorporError('conflict', `You already have a sandbox named "${sandbox.name}".`, { name: 'is taken' });
  };

  const [name, ip] = await sideBySide([takeName(undo.part()), takeAny(undo.part(), drawAddress, addressKey)]);
  return { name, ip };
}
