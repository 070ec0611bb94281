import { GetSecretValueCommand, PutSecretValueCommand, SecretsManagerClient } from '@aws-sdk/client-secrets-manager';
import { z } from 'zod';
import { clientConfig } from '../../shared/aws/clients.ts';
import { requiredSetting } from '../../shared/config.ts';

export const TicketSecret = z.object({ v: z.literal(1), privateKey: z.string(), publicKey: z.string() });

let client: SecretsManagerClient | undefined;

function secretsManager(): SecretsManagerClient {
  client ??= new SecretsManagerClient(clientConfig({ region: requiredSetting('AWS_REGION') }));
  return client;
}

export async function readSecret(arn: string): Promise<string> {
  return (await secretsManager().send(new GetSecretValueCommand({ SecretId: arn }))).SecretString ?? '';
}

export async function writeSecret(arn: string, text: string): Promise<void> {
  await secretsManager().send(new PutSecretValueCommand({ SecretId: arn, SecretString: text }));
}

export function parseTicketSecret(arn: string, text: string): z.infer<typeof TicketSecret> {
  try {
    return TicketSecret.parse(JSON.parse(text));
  } catch {
    // The parser's own message would quote the text.
    throw new Error(`The secret ${arn} holds no ticket keys that this Torpor can read.`);
  }
}

/** Turns `TORPOR_TICKET_SECRET` into the key itself, which is thus in no template and no function's configuration. */
export async function loadTicketKey(): Promise<void> {
  const arn = process.env.TORPOR_TICKET_SECRET;
  if (arn) process.env.TORPOR_TICKET_PRIVATE_KEY = parseTicketSecret(arn, await readSecret(arn)).privateKey;
}
