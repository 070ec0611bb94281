// A host's data folder belongs to one name in one deployment. Under another, the agent would take the guests that it
// finds there for strays, and end them.

import { randomBytes } from 'node:crypto';
import { existsSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import { z } from 'zod';
import { HostId } from '../../shared/protocols/host/host-id.ts';
import { lockDataFolder } from '../up/data-folder.ts';

const HostFile = z.object({ version: z.literal(1), id: HostId, table: z.string() });

const NAME_KEPT_CHARS = 20;

/** Machines made from one image may share a name, and two hosts with one id would take each other's lease. */
function newHostId(): string {
  const name = hostname()
    .replace(/\..*|[^A-Za-z0-9-]|^-+/g, '')
    .slice(0, NAME_KEPT_CHARS);
  return `${/^[A-Za-z0-9]/.test(name) ? name : 'host'}-${randomBytes(3).toString('hex')}`;
}

function readHostFile(path: string): z.infer<typeof HostFile> {
  try {
    return HostFile.parse(JSON.parse(readFileSync(path, 'utf8')));
  } catch (cause) {
    throw new Error(`${path} is damaged or from a newer Torpor, so it was left alone.`, { cause });
  }
}

/** Takes the folder until this process ends, and gives the host's id. */
export function claimHostFolder(dataDir: string, table: string, askedId: string | undefined): string {
  if (askedId && !HostId.safeParse(askedId).success) {
    throw new Error('TORPOR_HOST_ID (--id) must be 1 to 48 letters, digits and dashes, and not start with a dash.');
  }
  lockDataFolder(dataDir);
  const path = join(dataDir, 'host.json');
  if (!existsSync(path)) {
    writeFileSync(`${path}.new`, `${JSON.stringify({ version: 1, id: askedId || newHostId(), table })}\n`, {
      flush: true,
    });
    renameSync(`${path}.new`, path);
  }
  const known = readHostFile(path);
  if (known.table !== table || known.id !== (askedId || known.id)) {
    const whose = `host ${known.id} of the table ${known.table}`;
    throw new Error(`${dataDir} belongs to ${whose}. Keep to those, or choose another folder with --data-dir.`);
  }
  return known.id;
}
