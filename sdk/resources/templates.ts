import { MIB } from '../../shared/units.ts';
import type { ContextUploadView, CreateTemplate, TemplateLogFrame } from '../../shared/wire/templates.ts';
import { BuildError, ConnectionError, TorporError, unlessMissing } from '../errors.ts';
import { framesIn } from '../http/body.ts';
import { concatBytes, piecesOf, splitBytes } from '../http/bytes.ts';
import { idempotentBody } from '../http/call.ts';
import { type Listing, listing } from '../http/listing.ts';
import { reconnecting } from '../http/reconnect.ts';
import { loadNode } from '../load-node.ts';
import type { CallOptions, Content, Fields, MakeOptions, TemplateInfo } from '../types.ts';
import { Resource } from './resource.ts';

/** Small enough for a gateway, and to send again. */
const PART_BYTES = 4 * MIB;
/** As much as the server takes. */
const PARTS_MAX = 64;

export interface TemplateOptions extends Omit<Fields<typeof CreateTemplate, MakeOptions>, 'context' | 'base'> {
  /** What `COPY` reads: the path of a local folder (in Node), or a tar or tar.gz archive. */
  context?: Content;
}

export type BuildLogLine = Required<Pick<TemplateLogFrame, 'seq' | 'ts' | 'level' | 'line' | 'attempt'>>;

async function* inParts(archive: Content, signal: AbortSignal | undefined): AsyncGenerator<Uint8Array> {
  let held: Uint8Array[] = [];
  let bytes = 0;
  for await (const piece of piecesOf(archive, signal)) {
    held.push(piece);
    bytes += piece.length;
    if (bytes < PART_BYTES) continue;
    const all = concatBytes(held);
    bytes %= PART_BYTES;
    held = [all.subarray(all.length - bytes)];
    yield* splitBytes(all.subarray(0, all.length - bytes), PART_BYTES);
  }
  if (bytes > 0) yield concatBytes(held);
}

/** Images of your own, built from a Dockerfile. Each is given by its name or id. */
export class Templates extends Resource {
  /** Builds a template and waits until it is ready. A build that fails is a `BuildError`. */
  async build({
    onLog,
    ...options
  }: TemplateOptions & { onLog?: (line: BuildLogLine) => void }): Promise<TemplateInfo> {
    const { signal } = options;
    const begun = await this.create(options);
    for await (const line of this.logs(begun.id, { signal })) onLog?.(line);
    const deleted = { ...begun, status: 'failed', reason: 'It was deleted.' } as const;
    const outcome = (await this.get(begun.id, { signal }).catch(unlessMissing)) ?? deleted;
    if (outcome.status !== 'ready') throw new BuildError(outcome);
    return outcome;
  }

  /** Starts a build, and does not wait for it. */
  async create({ context, ...options }: TemplateOptions): Promise<TemplateInfo> {
    const archive = typeof context === 'string' ? (await loadNode('A context folder')).packContext(context) : context;
    const parts: string[] = [];
    try {
      for await (const upload of inParts(archive ?? '', options.signal)) {
        if (parts.length === PARTS_MAX) {
          const limit = `${(PARTS_MAX * PART_BYTES) / MIB} MiB`;
          throw new TorporError('too_large', `The context is over ${limit} when packed. Add to its .dockerignore.`);
        }
        const call = { upload, repeat: 'harmless', signal: options.signal } as const;
        parts.push((await this.transport.json<ContextUploadView>('POST /v1/template-contexts', call)).id);
      }
      const call = idempotentBody({ ...options, context: parts.length > 0 ? parts : undefined });
      return await this.transport.json('POST /v1/templates', call);
    } catch (error) {
      // Whatever cannot be deleted now expires.
      const drop = (id: string): Promise<void> =>
        this.transport.remove('DELETE /v1/template-contexts/{id}', { params: [id] });
      await Promise.allSettled(parts.map(drop));
      throw error;
    }
  }

  /** Newest first. */
  list({ signal }: CallOptions = {}): Listing<TemplateInfo> {
    return listing(this.transport, 'GET /v1/templates', { signal });
  }

  /** With its Dockerfile. A name finds only one that is ready. */
  get(ref: string, { signal }: CallOptions = {}): Promise<TemplateInfo> {
    return this.transport.json('GET /v1/templates/{ref}', { params: [ref], query: { include: 'dockerfile' }, signal });
  }

  /** Stops its build, if there is one. Sandboxes that were made from it are not affected. */
  delete(ref: string, { signal }: CallOptions = {}): Promise<void> {
    return this.transport.remove('DELETE /v1/templates/{ref}', { params: [ref], signal });
  }

  /** The lines of a build's log `after` a `seq`, up to its end. */
  logs(ref: string, { after = 0, signal }: { after?: number } & CallOptions = {}): AsyncGenerator<BuildLogLine> {
    const transport = this.transport;
    return reconnecting(signal, async function* (alive) {
      const call = { params: [ref], query: { follow: true, after }, long: true, signal };
      const response = await transport.open('GET /v1/templates/{ref}/logs', call);
      for await (const frame of framesIn<TemplateLogFrame>(response, signal)) {
        alive();
        if (frame.final) return;
        if (frame.seq === undefined) continue;
        after = frame.seq;
        yield frame as BuildLogLine;
      }
      throw new ConnectionError('The log ended before the build did.');
    });
  }
}
