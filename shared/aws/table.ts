import { randomBytes } from 'node:crypto';
import { EventEmitter } from 'node:events';
import {
  type AttributeValue,
  ConditionalCheckFailedException,
  DeleteItemCommand,
  DynamoDBClient,
  GetItemCommand,
  PutItemCommand,
  QueryCommand,
  UpdateItemCommand,
} from '@aws-sdk/client-dynamodb';
import { marshall, unmarshall } from '@aws-sdk/util-dynamodb';
import { backoffMs, sleep } from '../async.ts';
import { requiredSetting, serviceAddress } from '../config.ts';
import { TorporError } from '../errors.ts';
import { requestScope } from '../request.ts';
import { scaled } from '../timeouts.ts';
import { SECOND_MS } from '../units.ts';
import { clientConfig, type ServiceAddress } from './clients.ts';
import { hadNoEffect } from './outage.ts';
import { INDEXES, type IndexName } from './table-schema.ts';

/** The format of table items, stored on each as `v`. */
export const ITEM_VERSION = 1;

const CHANGE_ATTEMPTS_MAX = 40;
/** A write whose answer was lost is still recognised after this many later writes of its item. */
const EARLIER_WRITES_KEPT = 16;
const WRITE_ID_BYTES = 9;
/** More than fit in a page's 1 MB. */
const PAGE_ITEMS_MAX = 100_000;
const SILENCE_TIMEOUT_MS = scaled(5 * SECOND_MS);
const WRITES = ['PutItemCommand', 'UpdateItemCommand', 'DeleteItemCommand'];

export interface Key {
  pk: string;
  sk: string;
}

/** An item that is only ever replaced whole, on condition that nobody else replaced it first. */
export interface Generational extends Key {
  generation: number;
  /** The write that stored this generation, and the writes before that one, newest first. `advance` sets both. */
  write_id?: string;
  earlier_write_ids?: string[];
}

/** In an expression, `#name` stands for the attribute `name` unless `names` says otherwise. */
export interface Expression {
  condition?: string;
  names?: Record<string, string>;
  values?: Record<string, unknown>;
}

export interface Write<T> extends Expression {
  /**
   * The SDK repeats a write whose answer was lost, and the repeat can fail the condition because the first attempt
   * landed. So when a repeat is refused the item is read, and the write counts as done if this holds for it.
   */
  landed?: (item: T) => boolean;
}

export interface Query extends Omit<Expression, 'condition'> {
  /** Without one the read is strongly consistent. */
  index?: IndexName;
  partition: string;
  /** A condition on the sort key. */
  range?: string;
  /** In place of `range`: what the sort key begins with. */
  prefix?: string;
  /** The attributes to read. @default all */
  only?: string[];
  descending?: boolean;
  pageSize?: number;
  /** Each page is this many times the last, for a search that usually ends on its first. @default 1 */
  pageGrowth?: number;
}

type Stored = Record<string, AttributeValue>;

/** Reports each item that this process has put or updated, as it then was. */
export const storedItems = new EventEmitter<{ stored: [Key] }>();

/** An id by which a write can be recognised on its item. */
export function newWriteId(): string {
  return randomBytes(WRITE_ID_BYTES).toString('base64url');
}

function encode(item: object): Stored {
  return marshall(item, { removeUndefinedValues: true });
}

function attributes(
  texts: (string | undefined)[],
  { names = {}, values }: Expression,
): { ExpressionAttributeNames?: Record<string, string>; ExpressionAttributeValues?: Stored } {
  const used = texts.join(' ').match(/#\w+/g);
  return {
    ExpressionAttributeNames: used
      ? Object.fromEntries(used.map((name) => [name, names[name] ?? name.slice(1)]))
      : undefined,
    ExpressionAttributeValues: values && encode(values),
  };
}

/** A failed condition is an ordinary outcome. */
async function unlessRefused<T>(write: Promise<T>): Promise<T | 'refused' | 'repeat refused'> {
  try {
    return await write;
  } catch (error) {
    if (!(error instanceof ConditionalCheckFailedException)) throw error;
    return (error.$metadata.attempts ?? 1) > 1 ? 'repeat refused' : 'refused';
  }
}

/** One attempt at a write, on behalf of whichever request is making it. */
async function inScope<T>(write: () => Promise<T>): Promise<T> {
  const scope = requestScope.getStore();
  if (!scope) return write();
  await scope.fence?.();
  scope.writes++;
  return write().catch((error: unknown) => {
    if (hadNoEffect(error)) scope.writes--;
    throw error;
  });
}

function decode<T>(stored: Stored): T {
  const item = unmarshall(stored);
  if (Number(item.v) > ITEM_VERSION) {
    throw new Error(`The item ${item.pk} has format ${item.v}, from a newer Torpor. This one reads ${ITEM_VERSION}.`);
  }
  return item as T;
}

/** The DynamoDB table. Every write touches one item; those with a condition say whether it held. */
export class Table {
  readonly #client: DynamoDBClient;
  readonly #name: string;

  constructor(address: ServiceAddress, name: string) {
    this.#name = name;
    const config = clientConfig(address, { service: 'dynamodb', patient: true, silenceMs: SILENCE_TIMEOUT_MS });
    this.#client = new DynamoDBClient({ ...config, cacheMiddleware: true });
    // At this step it is inside the retries.
    this.#client.middlewareStack.add(
      (next, { commandName = '' }) => (WRITES.includes(commandName) ? (args) => inScope(() => next(args)) : next),
      { step: 'finalizeRequest', priority: 'low' },
    );
  }

  static fromEnvironment(): Table {
    return new Table(serviceAddress('dynamodb'), requiredSetting('TORPOR_TABLE'));
  }

  /** A strongly consistent read. */
  async get<T>({ pk, sk }: Key): Promise<T | undefined> {
    const { Item } = await this.#client.send(
      new GetItemCommand({ TableName: this.#name, Key: encode({ pk, sk }), ConsistentRead: true }),
    );
    return Item && decode<T>(Item);
  }

  async put<T extends Key>(item: T, expression: Write<T> = {}): Promise<boolean> {
    const command = new PutItemCommand({
      TableName: this.#name,
      Item: encode({ ...item, v: ITEM_VERSION }),
      ConditionExpression: expression.condition,
      ...attributes([expression.condition], expression),
    });
    const result = await unlessRefused(this.#client.send(command));
    const isStored =
      result === 'repeat refused' ? (await this.#ifLanded(item, expression)) !== undefined : result !== 'refused';
    if (isStored) storedItems.emit('stored', item);
    return isStored;
  }

  /** Gives the item as it is afterwards, or `undefined` if the condition failed. */
  async update<T>({ pk, sk }: Key, update: string, expression: Write<T>): Promise<T | undefined> {
    const command = new UpdateItemCommand({
      TableName: this.#name,
      Key: encode({ pk, sk }),
      UpdateExpression: update,
      ConditionExpression: expression.condition,
      ReturnValues: 'ALL_NEW',
      ...attributes([update, expression.condition], expression),
    });
    const result = await unlessRefused(this.#client.send(command));
    if (result === 'refused') return undefined;
    const item =
      result === 'repeat refused'
        ? await this.#ifLanded({ pk, sk }, expression)
        : result.Attributes && decode<T>(result.Attributes);
    if (item) storedItems.emit('stored', item as T & Key);
    return item;
  }

  /** An `update` that sets these attributes, and removes those that are `undefined`. */
  patch<T>(key: Key, fields: Partial<T>, { condition, values }: Expression = {}): Promise<T | undefined> {
    const set = Object.entries(fields).filter(([, value]) => value !== undefined);
    const removed = Object.entries(fields).filter(([, value]) => value === undefined);
    const clauses = [
      set.length > 0 ? `SET ${set.map(([name]) => `#${name} = :${name}`).join(', ')}` : '',
      removed.length > 0 ? `REMOVE ${removed.map(([name]) => `#${name}`).join(', ')}` : '',
    ];
    for (const [name, value] of set) values = { ...values, [`:${name}`]: value };
    return this.update<T>(key, clauses.join(' ').trim(), { condition, values });
  }

  /** Gives `false` if the condition failed. A repeat that finds the item gone counts as done. */
  async delete({ pk, sk }: Key, expression: Expression = {}): Promise<boolean> {
    const command = new DeleteItemCommand({
      TableName: this.#name,
      Key: encode({ pk, sk }),
      ConditionExpression: expression.condition,
      ...attributes([expression.condition], expression),
    });
    const result = await unlessRefused(this.#client.send(command));
    if (result === 'repeat refused') return (await this.get({ pk, sk })) === undefined;
    return result !== 'refused';
  }

  async #ifLanded<T>(key: Key, { landed }: Write<T>): Promise<T | undefined> {
    const item = landed && (await this.get<T>(key));
    return item && landed(item) ? item : undefined;
  }

  /** Yields matching items in key order, fetching pages only as they are needed. */
  async *query<T>(query: Query): AsyncGenerator<T> {
    const { partition, sort } = query.index ? INDEXES[query.index] : { partition: 'pk', sort: 'sk' };
    const range = query.prefix ? `begins_with(#${sort}, :prefix)` : query.range;
    const keyCondition = `#${partition} = :partition${range ? ` AND ${range}` : ''}`;
    const projection = query.only?.map((name) => `#${name}`).join(', ');
    const values = { ...query.values, ':partition': query.partition, ...(query.prefix && { ':prefix': query.prefix }) };
    let startKey: Stored | undefined;
    let { pageSize } = query;
    do {
      const page = await this.#client.send(
        new QueryCommand({
          TableName: this.#name,
          IndexName: query.index,
          ConsistentRead: !query.index,
          KeyConditionExpression: keyCondition,
          ProjectionExpression: projection,
          ScanIndexForward: !query.descending,
          Limit: pageSize && Math.min(PAGE_ITEMS_MAX, pageSize),
          ExclusiveStartKey: startKey,
          ...attributes([keyCondition, projection], { names: query.names, values }),
        }),
      );
      for (const item of page.Items ?? []) yield decode<T>(item);
      startKey = page.LastEvaluatedKey;
      pageSize &&= pageSize * (query.pageGrowth ?? 1);
    } while (startKey);
  }

  /** The first `limit` items of a query. */
  async collect<T>(query: Query, limit: number = Number.POSITIVE_INFINITY): Promise<T[]> {
    const items: T[] = [];
    for await (const item of this.query<T>({ pageSize: Number.isFinite(limit) ? limit : undefined, ...query })) {
      if (items.push(item) >= limit) break;
    }
    return items;
  }

  /**
   * Stores `item` as the successor of the generation that it carries; generation 0 is a new item. Gives what was
   * stored, or `undefined` if another write came first.
   */
  async advance<T extends Generational>(item: T): Promise<T | undefined> {
    const { generation, write_id: before, earlier_write_ids: earlier = [] } = item;
    const write_id = newWriteId();
    const earlier_write_ids = before ? [before, ...earlier].slice(0, EARLIER_WRITES_KEPT) : [];
    const next = { ...item, generation: generation + 1, write_id, earlier_write_ids };
    // An item that is deleted and made again counts its generations afresh, and only the write's id tells the two apart.
    const unchanged = {
      condition: `#generation = :generation${before ? ' AND #write_id = :before' : ''}`,
      values: { ':generation': generation, ':before': before },
    };
    const stored = await this.put(next, {
      ...(generation === 0 ? { condition: 'attribute_not_exists(#pk)' } : unchanged),
      landed: (now) => now.write_id === write_id || (now.earlier_write_ids?.includes(write_id) ?? false),
    });
    return stored ? next : undefined;
  }

  /**
   * Applies `edit` to the newest state of an item, starting from `seen`. After a lost race it reads again and calls
   * `edit` again. An `edit` that gives `undefined` writes nothing. The result is the item as it then stands.
   */
  async change<T extends Generational>(seen: T, edit: (item: T) => T | undefined): Promise<T> {
    let item = seen;
    for (let attempt = 0; attempt < CHANGE_ATTEMPTS_MAX; attempt++) {
      const edited = edit(item);
      if (!edited) return item;
      const stored = await this.advance(edited);
      if (stored) return stored;
      if (attempt > 0) await sleep(backoffMs(attempt, 2, 200));
      const newest = await this.get<T>(seen);
      if (!newest) throw new TorporError('not_found', 'It was deleted while it was being changed.');
      item = newest;
    }
    throw new TorporError('unavailable', 'Too many changes to it are under way at once. Try again.');
  }
}
