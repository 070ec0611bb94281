// Advances a build from wherever its item says that it stands. Each step goes: look in the cache, start, follow,
// checkpoint, cache. Each builder and checkpoint is recorded on the item before it is made, so a crash leaks none.
import { hasCode } from '../../../shared/errors.ts';
import { newId } from '../../../shared/ids.ts';
import { getCheckpoint } from '../../../shared/store/checkpoints.ts';
import { getSandbox } from '../../../shared/store/sandboxes.ts';
import type { Effort } from '../../../shared/templates/glob.ts';
import type { Caller } from '../../control/caller.ts';
import { Guest } from '../../control/guest/guest.ts';
import { awaitCheckpoint, beginCheckpoint } from '../../control/sandboxes/checkpoints.ts';
import type { BuildInput } from '../../control/store/recipe-envs.ts';
import { logLine } from '../../control/store/template-logs.ts';
import { dropUnlessCached, holdStep, offerStep } from '../../control/store/template-steps.ts';
import type { TemplateItem } from '../../control/store/templates.ts';
import type { ArchiveSource } from '../../control/templates/context/archive.ts';
import { select } from '../../control/templates/context/select.ts';
import { type Node, readTree } from '../../control/templates/context/tree.ts';
import { getUpload, readUploads, unusable } from '../../control/templates/context/uploads.ts';
import { nextStepKey } from '../../control/templates/digest.ts';
import { Planner, type Step } from '../../control/templates/dockerfile/plan.ts';
import { prepareFolder, startCopy, startRun } from './actions.ts';
import { builderProblem, discardBuilder, ensureBuilder } from './builder.ts';
import { BuilderLost, BuildFailed } from './failures.ts';
import { followProcess } from './follow.ts';
import type { TemplateLease } from './lease.ts';

const ATTEMPTS_MAX = 3;

/** Deletes the builder and the checkpoint that the current step has made so far. */
export async function abandonStep(caller: Caller, lease: TemplateLease): Promise<void> {
  const { work, held } = lease.item;
  await discardBuilder(caller, lease);
  if (work?.checkpoint_id) await dropUnlessCached(lease.table, lease.item, held.at(-1) as string, work.checkpoint_id);
}

export class Build {
  readonly #caller: Caller;
  readonly #lease: TemplateLease;
  readonly #digests: string[];
  readonly #steps: Step[];
  readonly #effort: Effort;
  #tree: Node | undefined;

  constructor(caller: Caller, lease: TemplateLease, { dockerfile, build_args, inherited, digests }: BuildInput) {
    const planner = new Planner(dockerfile, build_args);
    this.#caller = caller;
    this.#lease = lease;
    this.#digests = digests;
    this.#steps = planner.plan(inherited).steps;
    this.#effort = planner.effort;
    if (this.#steps.length !== digests.length) throw new BuildFailed('Torpor was upgraded during the build.');
  }

  get #item(): TemplateItem {
    return this.#lease.item;
  }

  /** Returns when every step is cached and the builder is gone. */
  async run(): Promise<void> {
    for (let step = this.#steps[this.#item.steps_done]; step; step = this.#steps[this.#item.steps_done]) {
      this.#caller.signal.throwIfAborted();
      const { line } = step;
      await this.#advance(step).catch((error: unknown) => this.#recover(line, error));
    }
    await discardBuilder(this.#caller, this.#lease);
  }

  async #advance(step: Step): Promise<void> {
    const { table } = this.#lease;
    const { steps_done, steps_total, steps_cached, held, work } = this.#item;
    const key = nextStepKey(this.#item, this.#digests[steps_done] as string);
    if (held.at(-1) !== key) {
      const heading = logLine('info', `Step ${steps_done + 1}/${steps_total}: ${step.title}`);
      await this.#lease.save({ status: 'building', held: [...held, key] }, [heading]);
    }
    const done = { steps_done: steps_done + 1, work: undefined, troubles: 0, reason: undefined };

    // Once this step has offered its checkpoint, the cache may answer with that very one.
    const cached = await holdStep(table, this.#item, key);
    if (cached && cached !== work?.checkpoint_id) {
      await abandonStep(this.#caller, this.#lease);
      const fields = { ...done, checkpoint_id: cached, steps_cached: steps_cached + 1 };
      return this.#lease.save(fields, [logLine('info', 'Taken from the cache.')]);
    }
    const taken = cached ?? (await this.#runStep(step));
    const checkpoint_id = await offerStep(table, this.#item, key, taken);
    if (checkpoint_id !== taken) await discardBuilder(this.#caller, this.#lease);
    await this.#lease.save({ ...done, checkpoint_id });
  }

  /** Gives the id of a ready checkpoint of the step's outcome. */
  async #runStep({ action }: Step): Promise<string> {
    const lease = this.#lease;
    if (!this.#item.work) {
      const builder = await ensureBuilder(this.#caller, lease);
      await lease.save({ work: {}, reason: undefined });
      const process_id = await this.#start(builder, action);
      await lease.save({ work: process_id ? { process_id } : { checkpoint_id: newId('snap') } });
    }
    const { builder_id, work } = this.#item;
    if (!builder_id || !(work?.process_id || work?.checkpoint_id)) {
      throw new BuilderLost('The step was interrupted as it began.');
    }
    if (work.process_id) {
      await followProcess(new Guest(this.#caller, builder_id), lease, work.process_id);
      await lease.save({ work: { checkpoint_id: newId('snap') } });
    }
    return this.#checkpoint(builder_id, this.#item.work?.checkpoint_id as string);
  }

  /** Gives the step's process, if it has one that may still be running. */
  async #start(builder: Guest, action: Step['action']): Promise<string | undefined> {
    if (action?.kind === 'run') return startRun(builder, action);
    if (action?.kind === 'copy') {
      const source = this.#context();
      this.#tree ??= await readTree(source, this.#effort);
      return startCopy(builder, action, select(this.#tree, action, this.#effort), source);
    }
    if (action) await prepareFolder(builder, action.owner, action.path);
    return undefined;
  }

  #context(): ArchiveSource {
    const { table, signal } = this.#caller;
    const { account_id, uploads } = this.#item;
    return async function* () {
      for (const id of uploads) {
        signal.throwIfAborted();
        const upload = await getUpload(table, account_id, id);
        if (!upload) throw unusable(id);
        yield* readUploads([upload]);
      }
    };
  }

  async #checkpoint(builderId: string, id: string): Promise<string> {
    const { table } = this.#lease;
    let checkpoint = await getCheckpoint(table, id);
    if (!checkpoint) {
      const sandbox = await getSandbox(table, builderId);
      if (!sandbox) throw new BuilderLost('The builder is gone.');
      checkpoint = await beginCheckpoint(this.#caller, sandbox, { purpose: 'template', id });
    }
    while (checkpoint.status === 'creating') checkpoint = await awaitCheckpoint(this.#caller, checkpoint);
    if (checkpoint.status === 'failed') throw new BuilderLost(`The step could not be saved. ${checkpoint.reason}`);
    return id;
  }

  /** Readies the step for another attempt if it was the builder that failed, and otherwise passes the error on. */
  async #recover(line: number, error: unknown): Promise<void> {
    const { steps_done, attempt, work } = this.#item;
    const failed = (why: string): BuildFailed =>
      new BuildFailed(`Step ${steps_done + 1}, on line ${line}, failed. ${why}`);
    if (this.#caller.signal.aborted) throw error;
    if (error instanceof BuildFailed || hasCode(error, 'invalid_request', 'too_large')) throw failed(error.message);
    const problem = error instanceof BuilderLost ? error.message : work && (await builderProblem(this.#lease));
    if (!problem) throw error;
    if (attempt >= ATTEMPTS_MAX) throw failed(`${problem} That was attempt ${attempt}, the last.`);
    await abandonStep(this.#caller, this.#lease);
    const notice = logLine('warn', `${problem} Step ${steps_done + 1} begins again in a new builder.`);
    await this.#lease.save({ work: undefined, attempt: attempt + 1 }, [notice]);
  }
}
