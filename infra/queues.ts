import { Duration } from 'aws-cdk-lib';
import { type IQueue, Queue, QueueEncryption } from 'aws-cdk-lib/aws-sqs';
import { Construct } from 'constructs';
import { suppressNag } from './checks.ts';

const RECEIVES_MAX = 5;
const COMMON = { encryption: QueueEncryption.SQS_MANAGED, enforceSSL: true };

/** `visibilityTimeout` has to be longer than its consumer's timeout. */
export function newQueue(scope: Construct, id: string, deadLetters: IQueue, visibilityTimeout: Duration): Queue {
  const deadLetterQueue = { queue: deadLetters, maxReceiveCount: RECEIVES_MAX };
  return new Queue(scope, id, { ...COMMON, visibilityTimeout, deadLetterQueue });
}

/** The queues that the stack makes. Each host makes its own. */
export class Queues extends Construct {
  /** Messages that no host could read. */
  readonly hostDeadLetters: Queue;
  /** Events that could not be taken in, runs that failed, and webhook deliveries that were given up. */
  readonly deadLetters: Queue;
  readonly runs: Queue;

  constructor(scope: Construct, id: string) {
    super(scope, id);
    const last = (name: string): Queue => {
      const queue = new Queue(this, name, { ...COMMON, retentionPeriod: Duration.days(14) });
      suppressNag(queue, 'SQS3', 'It is a dead-letter queue.');
      return queue;
    };
    this.hostDeadLetters = last('HostDeadLetters');
    this.deadLetters = last('DeadLetters');
    this.runs = newQueue(this, 'Runs', this.deadLetters, Duration.minutes(16));
  }
}
