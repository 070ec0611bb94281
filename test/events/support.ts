import { createHmac, randomUUID } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import {
  CreateQueueCommand,
  DeleteMessageCommand,
  GetQueueUrlCommand,
  ReceiveMessageCommand,
  SendMessageCommand,
} from '@aws-sdk/client-sqs';
import { afterAll, beforeAll, onTestFinished, vi } from 'vitest';
import { EventQueues } from '../../functions/control/events/event-queues.ts';
import { dispatch } from '../../functions/workers/events/dispatch.ts';
import { sqsClient } from '../../shared/aws/queues.ts';
import { listen } from '../../shared/http/server.ts';
import { dialFromEnvironment } from '../../shared/network/dial.ts';
import { ensureKeyFile, keyFileSecrets } from '../../shared/secrets/key-file.ts';
import { useWorlds } from '../billing/support.ts';
import { startService } from '../support/services.ts';

/** A queue as its user sees it. Without a name it is a new one. */
export async function openQueue(address, name?: string, Attributes?) {
  const client = sqsClient(address);
  const QueueName = name ?? `q${randomUUID()}`;
  const { QueueUrl } = await (name
    ? client.send(new GetQueueUrlCommand({ QueueName }))
    : client.send(new CreateQueueCommand({ QueueName, Attributes })));
  return {
    client,
    name: QueueName,
    url: QueueUrl as string,
    arn: `arn:aws:sqs:us-east-1:000000000000:${QueueName}`,
    send: (MessageBody, fields = {}) => client.send(new SendMessageCommand({ QueueUrl, MessageBody, ...fields })),
    /** Takes every message that is there, as JSON. */
    async drain() {
      const bodies = [];
      for (;;) {
        const { Messages = [] } = await client.send(new ReceiveMessageCommand({ QueueUrl, MaxNumberOfMessages: 10 }));
        if (Messages.length === 0) return bodies;
        for (const { Body = '', ReceiptHandle } of Messages) {
          bodies.push(JSON.parse(Body));
          await client.send(new DeleteMessageCommand({ QueueUrl, ReceiptHandle }));
        }
      }
    },
  };
}

/** A run queue that no worker reads, and a dead-letter queue. */
export async function idleQueues(address) {
  const [runs, deadLetters] = await Promise.all([openQueue(address), openQueue(address)]);
  return { runs, deadLetters, eventQueues: new EventQueues(address, (queue) => ({ runs, deadLetters })[queue].url) };
}

/** A server on loopback that keeps what it is sent. `answer` may be replaced. */
export async function startReceiver(server = createServer()) {
  const receiver = {
    url: '',
    requests: [],
    events: () => receiver.requests.map(({ body }) => JSON.parse(body)),
    answer: (response, _body): unknown => response.end(),
    close: () => server.close().closeAllConnections(),
  };
  server.on('request', async (request, response) => {
    const body = await text(request);
    receiver.requests.push({ url: request.url, headers: request.headers, body });
    receiver.answer(response, body);
  });
  receiver.url = await listen(server, '127.0.0.1', 0);
  return receiver;
}

/** Takes `PutEvents` as EventBridge does. */
export async function startBus() {
  const receiver = await startReceiver();
  const bus = { url: receiver.url, close: receiver.close, refusing: false, entries: [] };
  receiver.answer = (response, body) => {
    if (!bus.refusing) bus.entries.push(...JSON.parse(body).Entries);
    const entry = bus.refusing ? { ErrorCode: 'InternalFailure' } : { EventId: randomUUID() };
    response.setHeader('content-type', 'application/x-amz-json-1.1');
    response.end(JSON.stringify({ FailedEntryCount: Number(bus.refusing), Entries: [entry] }));
  };
  return bus;
}

/** The check that the manual gives to receivers. */
export function isSignedBy(secret, { headers, body }) {
  const key = Buffer.from(secret.replace('whsec_', ''), 'base64');
  const signed = `${headers['webhook-id']}.${headers['webhook-timestamp']}.${body}`;
  return headers['webhook-signature']
    .split(' ')
    .includes(`v1,${createHmac('sha256', key).update(signed).digest('base64')}`);
}

/** Dials as a deployment with this `TORPOR_EGRESS_ALLOW` does, and has the API check URLs by the same. */
export function dialAllowing(allow) {
  vi.stubEnv('TORPOR_EGRESS_NAMESPACE', '');
  vi.stubEnv('TORPOR_EGRESS_PROXY', '');
  vi.stubEnv('TORPOR_EGRESS_ALLOW', allow);
  onTestFinished(() => void vi.unstubAllEnvs());
  return dialFromEnvironment();
}

/** Worlds whose API has triggers and webhooks. No worker runs but those that a test calls. */
export function useEventWorlds() {
  const plainWorld = useWorlds();
  const folder = mkdtempSync(join(tmpdir(), 'torpor-events-'));
  let sqs;
  beforeAll(async () => {
    sqs = await startService('sqs');
  });
  afterAll(async () => {
    await sqs?.stop();
    rmSync(folder, { recursive: true });
  });
  const newSecrets = () => {
    const file = join(folder, randomUUID());
    ensureKeyFile(file);
    return keyFileSecrets(file);
  };
  return async () => {
    const world = await plainWorld();
    const { eventQueues, ...queues } = await idleQueues(sqs.address);
    const services = Object.assign(world.services, { eventQueues, secrets: newSecrets() });
    services.dial = dialAllowing('127.0.0.1');
    return {
      ...world,
      ...queues,
      services,
      sqs: sqs.address,
      newSecrets,
      /** One pass of the dispatcher, as it would be this much later. */
      dispatch: (laterMs = 0, changes = {}) =>
        dispatch({ ...services, ...changes }, { now: () => Date.now() + laterMs }),
    };
  };
}
