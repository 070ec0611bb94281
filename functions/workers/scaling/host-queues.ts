import { DeleteQueueCommand, paginateListQueues, QueueDoesNotExist } from '@aws-sdk/client-sqs';
import { sqsClient } from '../../../shared/aws/queues.ts';
import { requiredSetting, serviceAddress } from '../../../shared/config.ts';

const PAGE_MAX = 1000;

/** The queues that the group's hosts made when they joined. Hosts from elsewhere use another prefix. */
export class HostQueues {
  readonly #client = sqsClient(serviceAddress('sqs'));
  readonly #prefix = `${requiredSetting('TORPOR_QUEUE_PREFIX')}-`;

  /** The instance whose queue this is, if it is one of ours. */
  instanceOf(queueUrl: string): string | undefined {
    const name = queueUrl.slice(queueUrl.lastIndexOf('/') + 1);
    return name.startsWith(this.#prefix) ? /^i-[0-9a-f]+/.exec(name.slice(this.#prefix.length))?.[0] : undefined;
  }

  async list(): Promise<string[]> {
    const urls: string[] = [];
    const pages = paginateListQueues({ client: this.#client, pageSize: PAGE_MAX }, { QueueNamePrefix: this.#prefix });
    for await (const { QueueUrls = [] } of pages) urls.push(...QueueUrls);
    return urls;
  }

  async remove(QueueUrl: string): Promise<void> {
    try {
      await this.#client.send(new DeleteQueueCommand({ QueueUrl }));
    } catch (error) {
      // A deleted queue is listed for up to a minute more.
      if (!(error instanceof QueueDoesNotExist)) throw error;
    }
  }
}
