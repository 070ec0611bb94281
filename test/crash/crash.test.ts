// Resume, pause and destroy are each run once to find their durable steps. Then the API or the agent, whichever takes a
// step, is killed just before it and just after it, with a sandbox for each case.
import { afterAll, beforeAll, expect, test } from 'vitest';
import { sweep } from '../../functions/workers/sweeper.ts';
import { mapLimit, sleep } from '../../shared/async.ts';
import { isTransitional } from '../../shared/lifecycle.ts';
import { OVERDUE_AFTER_MS } from '../../shared/limits.ts';
import { flushFollowUps } from '../../shared/store/sandboxes.ts';
import { MINUTE_MS } from '../../shared/units.ts';
import { checkEnd, insist } from '../chaos/audit.ts';
import * as ops from '../chaos/operations.ts';
import { firstSandbox } from '../chaos/run.ts';
import { Trial } from '../chaos/trial.ts';
import { eventually } from '../support/stack.ts';
import { StepListener } from './steps.ts';

/** One kill serves this many cases. More emulated guests at a time would cost more than the kills that they save. */
const BATCH = 6;
const AT_ONCE = 3;
const SWEEP_EVERY_MS = 500;
/** No lease is meant to run out here. */
const LEASE_SECONDS = 30;

let trial;
let listener;
let source;

beforeAll(async () => {
  trial = await Trial.start(LEASE_SECONDS);
  listener = new StepListener(trial.cluster);
  // The sweeper would finish an operation that is only waiting to be killed.
  await trial.cluster.workers.stop();
  source = await firstSandbox(trial, { checkpoint_interval_seconds: 0 });
});
afterAll(() => trial?.remove());

const must = (operation, ...args) => insist(trial, operation.name, () => operation(trial, ...args));
const isSettled = ({ status, follow_ups }) => !isTransitional(status) && follow_ups.length === 0;
const settled = ({ id }) => trial.item(id, isSettled);

async function pausedFork() {
  const { id } = (await must(ops.fork, source, { start_paused: true })).data;
  // Its first audit event is left to the sweeper.
  await flushFollowUps(trial.cluster.table, await trial.item(id));
  return trial.subjects.get(id);
}

const resumeOn = (host_id) => (subject) => ops.resume(trial, subject, { host_id });
const [pause, destroy] = [ops.pause, ops.destroy].map((operation) => (subject) => operation(trial, subject));

/** A life is a list of operations. `check` follows each, and `traps` is filled in by a clean run. */
const LIFE = [
  {
    name: 'resume',
    from: 'paused',
    to: 'running',
    host: 0,
    operate: resumeOn('host-1'),
    check: (subject) => must(ops.write, subject),
  },
  {
    name: 'pause',
    from: 'running',
    to: 'paused',
    host: 0,
    operate: pause,
    // The other host has only the bucket to go by.
    check: (subject) => resumeOn('host-2')(subject).then(() => must(ops.read, subject)),
  },
  { name: 'destroy', from: 'running', to: 'destroyed', host: 1, operate: destroy },
];
const LIFE_ASLEEP = [{ name: 'destroy while paused', from: 'paused', to: 'destroyed', operate: destroy }];

async function findSteps(life) {
  const subject = await pausedFork();
  for (const stage of life) {
    const { steps } = listener.follow(subject.id);
    await stage.operate(subject);
    expect((await settled(subject)).status).toBe(stage.to);
    await trial.cluster.writesSettled();
    listener.release();
    // An order that was stored is carried out. One that was not has changed nothing.
    let outcome = stage.from;
    stage.traps = steps.flatMap((step) => {
      const before = { ...step, side: 'before', outcome };
      if (step.name.startsWith('PutItem SANDBOX')) outcome = stage.to;
      return [before, { ...step, side: 'after', outcome }];
    });
    await stage.check?.(subject);
    await settled(subject);
  }
  return life.map(({ traps }) => traps.map(({ name }) => name));
}

/** One kill meets every sandbox at its own trap. Gives their items once the system has recovered by itself. */
async function crash(victim, cases, operate) {
  const calls = [];
  const catchAt = ({ subject, trap }) => {
    const follower = listener.follow(subject.id, trap);
    calls.push(operate(subject));
    return eventually(() => follower.isCaught, `the ${trap.part} to reach ${trap.name}`);
  };
  // Late steps go first. Uploads that are held then block nobody, and few heartbeats follow a stop that is not written.
  for (const left = cases.toReversed(); left.length > 0; ) await Promise.all(left.splice(0, AT_ONCE).map(catchAt));
  await victim.kill();
  listener.release();
  await victim.start();
  const items = await eventually(async () => {
    const now = await mapLimit(cases, AT_ONCE, ({ subject }) => trial.item(subject.id));
    if (now.every(isSettled)) return now;
    // The sweeper, at a time when it finds them overdue.
    await sweep(trial.cluster, Date.now() + OVERDUE_AFTER_MS);
    await sleep(SWEEP_EVERY_MS);
  });
  await Promise.all(calls);
  await mapLimit(cases, AT_ONCE, ({ subject }) => ops.look(trial, subject));
  return items;
}

async function crashStage({ name, to, host, operate, check }, cases) {
  const victims = { API: trial.cluster.edge, agent: trial.cluster.hosts[host]?.agent };
  for (const [part, victim] of Object.entries(victims)) {
    const its = cases.filter(({ trap }) => trap?.part === part);
    const items = its.length > 0 ? await crash(victim, its, operate) : [];
    const line = ({ trap }, status) => `${name}, ${part} killed ${trap.side} ${trap.name}: ${status}`;
    const outcomes = its.map((each, index) => line(each, items[index].status));
    for (const outcome of outcomes) trial.note(outcome);
    expect(outcomes).toEqual(its.map((each) => line(each, each.trap.outcome)));
  }
  await mapLimit(cases, AT_ONCE, async ({ subject, trap }) => {
    if (trap?.outcome !== to) await operate(subject);
    expect((await settled(subject)).status).toBe(to);
    await check?.(subject);
    await settled(subject);
  });
}

/** The nth sandbox meets the nth trap of every operation in its life. */
async function crashAtEveryStep(life) {
  const count = Math.max(...life.map(({ traps }) => traps.length));
  for (let first = 0; first < count; first += BATCH) {
    const subjects = await mapLimit(Array(Math.min(BATCH, count - first)).fill(), 1, pausedFork);
    for (const stage of life) {
      await crashStage(
        stage,
        subjects.map((subject, index) => ({ subject, trap: stage.traps[first + index] })),
      );
      expect(trial.findings).toEqual([]);
    }
  }
}

test('a clean run shows the steps', async () => {
  expect([...(await findSteps(LIFE)), ...(await findSteps(LIFE_ASLEEP))]).toEqual(
    [
      ['UpdateItem HOST/HOST, 1', 'SendMessage, 1', 'PutItem SANDBOX/SANDBOX running, 1'],
      ['PutItem PINS/, 1', 'PUT packs, 1', 'PUT manifests, 1', 'UpdateItem HOST/HOST, 1'],
      ['PutItem ARRIVALS/, 1', 'DeleteItem NAME/CLAIM, 1'],
      ['PutItem SANDBOX/SANDBOX destroyed, 1'],
    ].map((some) => expect.arrayContaining(some)),
  );
});

test('a resume, a pause and a destroy recover from a kill at each', () => crashAtEveryStep(LIFE), 15 * MINUTE_MS);

test('so does the destroy of a paused sandbox, which the API does alone', () => crashAtEveryStep(LIFE_ASLEEP));

test('after all those kills the ledger is exact, and nothing has leaked', async () => {
  await trial.cluster.workers.start();
  await must(ops.read, source);
  await checkEnd(trial);
  expect(trial.findings).toEqual([]);
});
