// Does for one queue what Lambda's event source mapping does, where there is no Lambda.
import {
  DeleteMessageCommand,
  GetQueueUrlCommand,
  type Message,
  ReceiveMessageCommand,
  type SQSClient,
} from '@aws-sdk/client-sqs';
import { backoffMs, sleep } from '../../../shared/async.ts';
import { log } from '../../../shared/log.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import type { Batch, BatchResult, QueueRecord } from './batch.ts';

const POLL_SECONDS = 20;
const BATCH_MAX = 10;
const RUNNING_MAX = 256;
const RETRY_MAX_MS = 10 * SECOND_MS;

function recordOf(queue: string, { MessageId = '', Body = '', MessageAttributes = {} }: Message): QueueRecord {
  const attributes = Object.entries(MessageAttributes).map(([name, { StringValue }]) => [
    name,
    { stringValue: StringValue },
  ]);
  const messageAttributes = Object.fromEntries(attributes);
  return { messageId: MessageId, body: Body, eventSourceARN: `arn:aws:sqs:::${queue}`, messageAttributes };
}

/** Passes messages to a Lambda handler until `signal` aborts, and deletes those that it does not report. */
export async function readQueue(
  client: SQSClient,
  queue: { name: string; url?: string },
  handler: (batch: Batch) => Promise<BatchResult>,
  signal?: AbortSignal,
): Promise<void> {
  let QueueUrl = queue.url;
  const running = new Set<Promise<unknown>>();
  const handle = async (messages: Message[]): Promise<void> => {
    const { batchItemFailures } = await handler({ Records: messages.map((message) => recordOf(queue.name, message)) });
    for (const { MessageId, ReceiptHandle } of messages) {
      if (batchItemFailures.some(({ itemIdentifier }) => itemIdentifier === MessageId)) continue;
      await client.send(new DeleteMessageCommand({ QueueUrl, ReceiptHandle }));
    }
  };
  for (let failures = 0; !signal?.aborted; ) {
    try {
      while (running.size >= RUNNING_MAX) await Promise.race(running);
      QueueUrl ??= (await client.send(new GetQueueUrlCommand({ QueueName: queue.name }))).QueueUrl;
      const poll = { MaxNumberOfMessages: BATCH_MAX, WaitTimeSeconds: POLL_SECONDS, MessageAttributeNames: ['All'] };
      const { Messages = [] } = await client.send(new ReceiveMessageCommand({ QueueUrl, ...poll }), {
        abortSignal: signal,
      });
      // Each message goes alone unless order matters, so that a long run holds up no other.
      for (const messages of queue.name.endsWith('.fifo') ? [Messages] : Messages.map((message) => [message])) {
        const work: Promise<unknown> = handle(messages)
          .catch((error: unknown) => log.warn('a message will come again', { queue: queue.name, error }))
          .finally(() => running.delete(work));
        running.add(work);
      }
      failures = 0;
    } catch (error) {
      if (signal?.aborted) break;
      log.warn('could not read a queue', { queue: queue.name, error });
      await sleep(backoffMs(failures++, SECOND_MS / 4, RETRY_MAX_MS));
    }
  }
  await Promise.all(running);
}
