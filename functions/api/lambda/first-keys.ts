// The CloudFormation custom resource that fills a deployment's two secrets. Doing it again changes nothing.
import type { CloudFormationCustomResourceEvent } from 'aws-lambda';
import { backoffMs, sleep } from '../../../shared/async.ts';
import { Table } from '../../../shared/aws/table.ts';
import { requiredSetting } from '../../../shared/config.ts';
import { messageOf } from '../../../shared/errors.ts';
import { log } from '../../../shared/log.ts';
import { newTicketKeys } from '../../../shared/tickets.ts';
import { SECOND_MS } from '../../../shared/units.ts';
import { authenticate, createAccount, createKey, OPERATOR_ACCOUNT_ID } from '../../control/store/accounts.ts';
import { parseTicketSecret, readSecret, writeSecret } from '../../control/ticket-secret.ts';

const REPORT_ATTEMPTS_MAX = 5;
const REPORT_TIMEOUT_MS = 10 * SECOND_MS;
/** CloudFormation takes 4 KiB in all. */
const REASON_MAX_CHARS = 1000;

/** CloudFormation makes the secret with letters and digits in it. Anything else is never overwritten. */
const isPlaceholder = (text: string): boolean => /^[A-Za-z0-9]*$/.test(text);

async function ticketPublicKey(arn: string): Promise<string> {
  const stored = await readSecret(arn);
  if (!isPlaceholder(stored)) return parseTicketSecret(arn, stored).publicKey;
  const keys = newTicketKeys();
  await writeSecret(arn, JSON.stringify({ v: 1, ...keys }));
  return keys.publicKey;
}

async function ensureOperatorKey(arn: string): Promise<void> {
  const table = Table.fromEnvironment();
  if (await authenticate(table, await readSecret(arn))) return;
  await createAccount(table, 'operator', OPERATOR_ACCOUNT_ID);
  const { secret } = await createKey(table, { account_id: OPERATOR_ACCOUNT_ID, name: 'cdk deploy', operator: true });
  await writeSecret(arn, secret);
}

/** Without this answer a deployment waits for an hour. */
async function report(event: CloudFormationCustomResourceEvent, outcome: object): Promise<void> {
  const { StackId, RequestId, LogicalResourceId } = event;
  // Bytes, because a string would bring a content type that the URL's signature does not cover.
  const body = Buffer.from(
    JSON.stringify({ StackId, RequestId, LogicalResourceId, PhysicalResourceId: 'keys', ...outcome }),
  );
  for (let attempt = 1; ; attempt++) {
    try {
      const signal = AbortSignal.timeout(REPORT_TIMEOUT_MS);
      const { ok, status } = await fetch(event.ResponseURL, { method: 'PUT', body, signal });
      if (ok) return;
      throw new Error(`CloudFormation answered ${status}.`);
    } catch (error) {
      if (attempt === REPORT_ATTEMPTS_MAX) throw error;
      await sleep(backoffMs(attempt, 100, 5 * SECOND_MS));
    }
  }
}

export async function firstKeys(event: CloudFormationCustomResourceEvent): Promise<void> {
  if (event.RequestType === 'Delete') return report(event, { Status: 'SUCCESS' });
  let outcome: object;
  try {
    await ensureOperatorKey(requiredSetting('TORPOR_OPERATOR_SECRET'));
    const TicketPublicKey = await ticketPublicKey(requiredSetting('TORPOR_TICKET_SECRET'));
    outcome = { Status: 'SUCCESS', Data: { TicketPublicKey } };
  } catch (error) {
    log.error('could not make the first keys', { error });
    outcome = { Status: 'FAILED', Reason: messageOf(error).slice(0, REASON_MAX_CHARS) };
  }
  await report(event, outcome);
}
