import { type Command, InvalidArgumentError, Option } from 'commander';
import type { Delivery, SandboxEventType, WebhookInfo } from '../../sdk/index.ts';
import { ago } from '../../shared/figures.ts';
import { STATUSES } from '../../shared/lifecycle.ts';
import { connect } from '../client/connect.ts';
import { type Columns, type JsonFlag, printHint, show, showFields, showTable } from '../client/output.ts';
import { durationSeconds } from '../client/quantities.ts';
import { define, enabledBy, forEachRef, group, many, withSwitch } from './define.ts';

interface WebhookFlags extends JsonFlag {
  event?: SandboxEventType[];
  description?: string;
}

const COLUMNS: Columns<WebhookInfo> = {
  ID: ({ id }) => id,
  ENABLED: ({ enabled }) => (enabled ? 'yes' : 'no'),
  URL: ({ url }) => url,
  EVENTS: ({ events }) => events?.join(' ') ?? 'all',
  DESCRIPTION: ({ description }) => description,
};

const DELIVERY_COLUMNS: Columns<Delivery> = {
  EVENT: ({ event }) => event.id,
  TYPE: ({ event }) => event.type,
  STATUS: ({ status }) => status,
  ATTEMPTS: ({ attempts }) => attempts,
  TRIED: ({ attempted_at }) => ago(attempted_at),
  ANSWER: ({ reason, response_status }) => reason ?? response_status,
};

function eventType(text: string): SandboxEventType {
  const status = STATUSES.find((known) => known === text.replace(/^sandbox\./, ''));
  if (!status) throw new InvalidArgumentError(`It must be one of ${STATUSES.join(', ')}.`);
  return `sandbox.${status}`;
}

function withWebhookSettings(command: Command): Command {
  return command
    .option('--event <status>', 'only when a sandbox gets this status (default: any)', many(eventType))
    .option('--description <text>', 'a note for yourself');
}

function showSecret(flags: JsonFlag, webhook: WebhookInfo): void {
  showFields(flags, flags.json ? webhook : { id: webhook.id, secret: webhook.secret });
  printHint(flags, 'The secret is shown only this once.');
}

/** A webhook's URL is the nearest thing that it has to a name. */
async function idOf(ref: string): Promise<string> {
  if (!/^https?:/i.test(ref)) return ref;
  const [first, second] = (await connect().webhooks.list().all()).filter(({ url }) => url === ref);
  if (first && !second) return first.id;
  throw new Error(`${first ? 'More than one' : 'No'} webhook has this URL. \`torpor webhook ls\` has their ids.`);
}

export function addWebhookCommands(program: Command): void {
  const url = 'https://example.com/hook';
  const examples = [`webhook create ${url} --event paused --event error`, `webhook deliveries ${url}`];
  const webhook = group(program, 'webhook', 'Be told when sandboxes change status.', examples);

  withWebhookSettings(define(webhook, 'create <url>', 'Create a webhook, and print its secret.', examples)).action(
    async (url, { event: events, description, ...flags }: WebhookFlags) =>
      showSecret(flags, await connect().webhooks.create({ url, events, description })),
  );

  const setting = define(webhook, 'set <webhook>', 'Change a webhook.', [`webhook set ${url} --disable`]);
  withSwitch(withWebhookSettings(setting), 'send events', 'send none')
    .addOption(new Option('--all-events', 'send every event').conflicts('event'))
    .option('--url <url>', 'where to send them')
    .action(async (ref, { url, event, allEvents, description, ...flags }) => {
      const changes = { url, events: allEvents ? null : event, description, enabled: enabledBy(flags) };
      const changed = await connect().webhooks.update(await idOf(ref), changes);
      show(flags, changed, changed.id);
    });

  define(webhook, 'ls', 'List webhooks.', ['webhook ls']).action(async (flags) =>
    showTable(flags, await connect().webhooks.list().all(), COLUMNS, 'No webhooks. See `torpor webhook create -h`.'),
  );

  define(webhook, 'ping <webhook>', 'Send a test event, and print its id.', [`webhook ping ${url}`]).action(
    async (ref, flags) => {
      const delivery = await connect().webhooks.ping(await idOf(ref));
      show(flags, delivery, delivery.event.id);
    },
  );

  define(webhook, 'deliveries <webhook>', 'List deliveries, newest first.', examples.slice(1))
    .addOption(new Option('--status <status>').choices(['pending', 'delivered', 'failed', 'cancelled']))
    .action(async (ref, flags) => {
      const found = connect().webhooks.deliveries(await idOf(ref), { status: flags.status });
      showTable(flags, await found.all(), DELIVERY_COLUMNS, 'No deliveries. `torpor webhook ping` sends one.');
    });

  define(webhook, 'retry <webhook> <event>', 'Send an event again.', [`webhook retry ${url} EVENT_ID`]).action(
    async (ref, event, flags) => show(flags, await connect().webhooks.retry(await idOf(ref), event), event),
  );

  define(webhook, 'rotate <webhook>', 'Make a new secret.', [`webhook rotate ${url} --overlap 1h`])
    .option('--overlap <duration>', 'how long the old one signs too (default: 1d)', durationSeconds)
    .action(async (ref, flags) =>
      showSecret(flags, await connect().webhooks.rotate(await idOf(ref), { overlap_seconds: flags.overlap })),
    );

  define(webhook, 'rm <webhook...>', 'Delete webhooks.', [`webhook rm ${url}`]).action((refs, flags) =>
    forEachRef(flags, refs, 'Deleting', async (torpor, ref) => torpor.webhooks.delete(await idOf(ref))),
  );
}
