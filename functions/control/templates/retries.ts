import type { Caller } from '../caller.ts';
import { madeEarlier, stableId, startOver } from '../idempotency/attempt.ts';
import { changeTemplate, getRecipe, getTemplate, newTemplateId, type TemplateItem } from '../store/templates.ts';

export const stableTemplateId = (caller: Caller): string => newTemplateId(stableId(caller));

/** Whether the request that stored the template still has its lease. */
const isWithRequest = ({ lease_id }: TemplateItem): boolean => lease_id?.startsWith('req-') ?? false;

/** The template, if an earlier attempt got as far as its recipe. Anything less is cleared for this attempt. */
export function templateMadeEarlier(caller: Caller): Promise<TemplateItem | undefined> {
  const { table } = caller;
  return madeEarlier(caller, async () => {
    const item = await getTemplate(table, stableTemplateId(caller));
    if (!item) return undefined;
    if (!item.deleted_at && (await getRecipe(table, item.id))) {
      const released = { lease_id: undefined, due_at: Date.now() };
      return changeTemplate(table, item, (newest) => (isWithRequest(newest) ? released : undefined));
    }
    // Under the same id, this attempt has the name, the steps and the uploads that the other took.
    const unchanged = { condition: '#generation = :generation', values: { ':generation': item.generation } };
    if (item.deleted_at || !isWithRequest(item) || !(await table.delete(item, unchanged))) await startOver(caller);
    return undefined;
  });
}
