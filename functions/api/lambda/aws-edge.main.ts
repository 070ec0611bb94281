// The edge as the AWS stack runs it, with its key from Secrets Manager.
import { loadTicketKey } from '../../control/ticket-secret.ts';

await loadTicketKey();
await import('../edge/edge.main.ts');
