import { expect, test } from 'vitest';
import { aligned } from '../../cli/client/output.ts';

test('columns line up after wide characters, emoji and combining marks', () => {
  const rows = ['abcde', '日本', '🙂', 'e\u0301'].map((text) => [text, 'x']);
  expect(aligned(rows)).toEqual(['abcde  x', '日本   x', '🙂     x', 'e\u0301      x']);
});
