import { DockerfileParser } from 'dockerfile-ast';
import { invalid } from '../../../../shared/errors.ts';

const INSTRUCTIONS_MAX = 1000;

export interface Instruction {
  /** Where it begins, counted from 1. */
  line: number;
  /** In upper case. */
  keyword: string;
  /** What follows the keyword, as one line. */
  text: string;
}

export interface Dockerfile {
  escapeChar: string;
  instructions: Instruction[];
}

/**
 * The parser takes a quoted `<<` for a here-document and drops the lines after it, and misses a continuation that
 * follows an escaped space. Neither character decides where a supported instruction ends, so it is shown neither.
 */
function masked(line: string): string {
  return line.trimEnd().replace(/<|[\\`](?!$)/g, '_');
}

/** Splits a Dockerfile into instructions, whatever its line ends, case, comments and continuations. */
export function readDockerfile(source: string): Dockerfile {
  const lines = source.replace(/^\uFEFF+/, '').split(/\r\n?|\n/);
  const parsed = DockerfileParser.parse(lines.map(masked).join('\n'));
  const escapeChar = parsed.getEscapeCharacter();
  if (parsed.getInstructions().length > INSTRUCTIONS_MAX) {
    throw invalid('dockerfile', `must have at most ${INSTRUCTIONS_MAX} instructions`);
  }
  const instructions = parsed.getInstructions().flatMap((instruction) => {
    const { start, end } = instruction.getRange();
    const whole = lines
      .slice(start.line, end.line + 1)
      .map((line) => line.trimEnd())
      .filter((line) => !line.trimStart().startsWith('#'))
      .map((line) => (line.endsWith(escapeChar) ? line.slice(0, -1) : line))
      .join('')
      .trim();
    const [keyword = ''] = whole.split(/[ \t]/, 1);
    const text = whole.slice(keyword.length).trimStart();
    return keyword ? [{ line: start.line + 1, keyword: keyword.toUpperCase(), text }] : [];
  });
  return { escapeChar, instructions };
}
