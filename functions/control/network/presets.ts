import { createHash } from 'node:crypto';
import { z } from 'zod';
import { messageOf } from '../../../shared/errors.ts';
import { normalizeRules, type Presets } from '../../../shared/network/egress-rules.ts';

const PresetsFile = z.record(z.string().regex(/^@?[a-z0-9][a-z0-9-]{0,62}$/), z.array(z.string()).min(1));

/** Reads the operator's presets: a JSON object of rule lists. An empty list is refused, as it would allow everything. */
export function parsePresets(json: string | undefined): Presets {
  try {
    const entries = Object.entries(PresetsFile.parse(JSON.parse(json || '{}')));
    return Object.fromEntries(entries.map(([token, rules]) => [token.replace(/^@?/, '@'), normalizeRules(rules)]));
  } catch (cause) {
    const why = cause instanceof z.ZodError ? z.prettifyError(cause).replace(/\s+/g, ' ') : messageOf(cause);
    throw new Error(`The egress presets must be like {"@name": ["host", ...]}: ${why}`, { cause });
  }
}

export function presetsVersion(presets: Presets): string {
  return createHash('sha256').update(JSON.stringify(presets)).digest('hex').slice(0, 12);
}
