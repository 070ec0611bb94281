// Tells sleeping workers when to look at the table. The items are the truth, and workers look now and then anyway, so a
// message that is lost only delays work, and one that is forged only causes a look.
import {
  DeleteMessageBatchCommand,
  GetQueueUrlCommand,
  ReceiveMessageCommand,
  SendMessageCommand,
  type SQSClient,
} from '@aws-sdk/client-sqs';
import { z } from 'zod';
import { serviceAddress } from '../config.ts';
import type { ServiceAddress } from './clients.ts';
import { POLL_SECONDS, SEND_SILENCE_MS, sqsClient } from './queues.ts';

export const WAKE_QUEUE_SETTING = 'TORPOR_WAKE_QUEUE';

/** No host's id has an underscore, so this is never a host's queue. */
export const wakeQueueName = (queuePrefix: string): string => `${queuePrefix}_wakes`;

/** By topic, the earliest time at which something of it is due. */
export type Wakes = Record<string, number>;

const WakeMessage = z.object({ v: z.literal(1), due: z.record(z.string(), z.number()) });

function wakesIn(body: string): Wakes {
  try {
    return WakeMessage.parse(JSON.parse(body)).due;
  } catch {
    return {};
  }
}

export class WakeQueue {
  readonly #reader: SQSClient;
  readonly #sender: SQSClient;
  readonly #name: string;
  #url: string | undefined;

  constructor(address: ServiceAddress, name: string) {
    this.#reader = sqsClient(address);
    this.#sender = sqsClient(address, SEND_SILENCE_MS);
    this.#name = name;
  }

  /** A deployment without one has workers that never sleep, or that a schedule calls. */
  static fromEnvironment(): WakeQueue | undefined {
    const name = process.env[WAKE_QUEUE_SETTING];
    return name ? new WakeQueue(serviceAddress('sqs'), name) : undefined;
  }

  async send(due: Wakes): Promise<void> {
    const MessageBody = JSON.stringify({ v: 1, due });
    await this.#sender.send(new SendMessageCommand({ QueueUrl: await this.#findUrl(), MessageBody }));
  }

  /** One long poll. A message that cannot be read is deleted with the others. */
  async receive(handle: (due: Wakes) => void, abortSignal?: AbortSignal): Promise<void> {
    const QueueUrl = await this.#findUrl();
    const { Messages = [] } = await this.#reader.send(
      new ReceiveMessageCommand({ QueueUrl, MaxNumberOfMessages: 10, WaitTimeSeconds: POLL_SECONDS }),
      { abortSignal },
    );
    for (const { Body = '' } of Messages) handle(wakesIn(Body));
    const Entries = Messages.map(({ ReceiptHandle }, index) => ({ Id: `${index}`, ReceiptHandle }));
    if (Entries.length > 0) await this.#sender.send(new DeleteMessageBatchCommand({ QueueUrl, Entries }));
  }

  async #findUrl(): Promise<string | undefined> {
    this.#url ??= (await this.#sender.send(new GetQueueUrlCommand({ QueueName: this.#name }))).QueueUrl;
    return this.#url;
  }
}
