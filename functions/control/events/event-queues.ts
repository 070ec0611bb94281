import { SendMessageCommand, type SQSClient } from '@aws-sdk/client-sqs';
import { z } from 'zod';
import type { ServiceAddress } from '../../../shared/aws/clients.ts';
import { sqsClient } from '../../../shared/aws/queues.ts';
import { requiredSetting, serviceAddress } from '../../../shared/config.ts';
import { log } from '../../../shared/log.ts';
import { KIB, SECOND_MS } from '../../../shared/units.ts';

/** It names a run that is stored already, so a forged one can start nothing. */
export const RunMessage = z.object({
  v: z.literal(1),
  account_id: z.string().regex(/^acct-[0-9a-z]{1,26}$/),
  run_id: z.string().max(64),
});

export const QUEUE_SETTINGS = { runs: 'TORPOR_RUN_QUEUE_URL', deadLetters: 'TORPOR_DEAD_LETTER_QUEUE_URL' } as const;

/** What every SQS server takes. */
const MESSAGE_MAX_BYTES = 256 * KIB;

/** JSON without the two characters that it allows and SQS refuses. */
function messageBody(value: object): string {
  return JSON.stringify(value).replace(/[\ufffe\uffff]/g, (odd) => `\\u${odd.charCodeAt(0).toString(16)}`);
}

/** The queue that calls a worker to a run, and the one that gets what has failed for good. */
export class EventQueues {
  readonly #client: SQSClient;
  readonly #urlOf: (queue: keyof typeof QUEUE_SETTINGS) => string;

  constructor(address: ServiceAddress, urlOf: (queue: keyof typeof QUEUE_SETTINGS) => string) {
    this.#client = sqsClient(address);
    this.#urlOf = urlOf;
  }

  /** A part needs only the URLs of the queues that it sends to. */
  static fromEnvironment(): EventQueues {
    return new EventQueues(serviceAddress('sqs'), (queue) => requiredSetting(QUEUE_SETTINGS[queue]));
  }

  /** A failure is only logged: the run is stored, and the dispatcher queues it again. */
  async queueRun({ account_id, id }: { account_id: string; id: string }, delayMs: number = 0): Promise<void> {
    try {
      const MessageBody = messageBody({ v: 1, account_id, run_id: id });
      const DelaySeconds = Math.ceil(delayMs / SECOND_MS);
      await this.#client.send(new SendMessageCommand({ QueueUrl: this.#urlOf('runs'), MessageBody, DelaySeconds }));
    } catch (error) {
      log.warn('could not queue a run', { run_id: id, error });
    }
  }

  /** The event is left out if the message would be too large with it. */
  async deadLetter(letter: { type: string; event?: string } & Record<string, unknown>): Promise<void> {
    const whole = messageBody({ v: 1, ...letter });
    const fits = Buffer.byteLength(whole) <= MESSAGE_MAX_BYTES;
    const MessageBody = fits ? whole : messageBody({ v: 1, ...letter, event: undefined, event_left_out: true });
    await this.#client.send(new SendMessageCommand({ QueueUrl: this.#urlOf('deadLetters'), MessageBody }));
  }
}
