// biome-ignore-all lint/suspicious/noTemplateCurlyInString: these are Dockerfile variables
import { execFileSync } from 'node:child_process';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { stepDigest } from '../../functions/control/templates/digest.ts';
import { IMAGE_PATH, Planner } from '../../functions/control/templates/dockerfile/plan.ts';
import { withPlainSpacing } from '../../functions/control/templates/dockerfile/words.ts';
import { TorporError } from '../../shared/errors.ts';
import { Effort, Glob } from '../../shared/templates/glob.ts';
import { STEPS_MAX } from '../../shared/wire/templates.ts';

const seed = 20261225;
const FROM = 'FROM devbox:1\n';

const planOf = (source, args = {}, inherited = { envs: [] }) =>
  new Planner(source, Object.entries(args)).plan(inherited);
const actionsOf = (body, args) => planOf(FROM + body, args).steps.map(({ action }) => action);
const envOf = (body, args) => Object.fromEntries(planOf(FROM + body, args).defaults.envs);
const digestsOf = (body, args) => planOf(FROM + body, args).steps.map((step) => stepDigest(step));

describe('spelling', () => {
  const instructions = [
    ['ARG', 'BASE=devbox:1'],
    ['FROM', '$BASE', 'AS', 'only'],
    ['ARG', 'VERSION=3'],
    ['ENV', 'A="one  two"', 'B=$VERSION', 'C=é\\ '.concat('ü')],
    ['WORKDIR', '/srv/app'],
    ['RUN', 'echo', '"a  # b <<c"', '&&', 'echo', '"$(uname -m)"', 'x\\ ', '>', '`echo out`'],
    ['RUN', '["printf",', '"%s  %s",', '"$A"]'],
    ['COPY', '--chmod=755', 'a', 'b', './'],
    ['USER', 'nobody'],
  ];
  const outcome = (source) => {
    const { steps, defaults } = planOf(source);
    return { defaults, digests: steps.map((step) => stepDigest(step)) };
  };
  const plain = outcome(instructions.map((words) => words.join(' ')).join('\n'));

  test('line ends, a BOM, case, comments and continuations change neither the plan nor its keys', () => {
    const gap = fc.constantFrom(' ', '\t', '   ', ' \\\n', ' \\  \n    ', " \\\n  # it's a note \\\n\n\t", '\\\n ');
    const between = fc.constantFrom('\n', '  \n\n', '\n# RUN false \\\n', '\n   # x=y\n  ');
    const spelled = instructions.map(([keyword, ...words]) =>
      fc
        .tuple(fc.mixedCase(fc.constant(keyword)), between, ...words.map(() => gap))
        .map(([first, end, ...gaps]) => first + words.map((word, index) => gaps[index] + word).join('') + end),
    );
    const start = fc.constantFrom('', '\uFEFF', '\uFEFF# syntax=docker/dockerfile:1\n', '# a note\n\n');
    expect(plain.digests).toHaveLength(5);
    fc.assert(
      fc.property(start, fc.tuple(...spelled), fc.constantFrom('\n', '\r\n', '\r'), (head, lines, lineEnd) => {
        expect(outcome((head + lines.join('')).replaceAll('\n', lineEnd))).toEqual(plain);
      }),
      { seed, numRuns: 300 },
    );
  });

  test('a continuation joins without a space, and the escape directive changes its character', () => {
    expect(envOf('ENV A="one \\\n  two" B=th\\\nree')).toEqual({ A: 'one   two', B: 'three' });
    const { defaults } = planOf(`# escape=\`\n${FROM}ENV A=c:\\dir\\ \`\n B=\`$x`);
    expect(defaults.envs).toEqual([
      ['A', 'c:\\dir\\'],
      ['B', '$x'],
    ]);
  });

  test('spacing is only made plain where a real shell ignores it', () => {
    const piece = fc.constantFrom(' ', '  ', '\t', 'a', '"', "'", '\\', '$(echo ', ')', '${u:-', '}', '`echo ', '`');
    const commands = fc
      .sample(fc.array(piece, { minLength: 3, maxLength: 9 }), { seed, numRuns: 3000 })
      .map((pieces) => `printf '<%s>' ${pieces.join('')}`)
      .filter((command) => withPlainSpacing(command) !== command)
      .slice(0, 600);
    const script = 'for c; do (eval "$c") 2>/dev/null; echo " $?"; done';
    const outputs = (all) => execFileSync('sh', ['-c', script, 'sh', ...all], { encoding: 'utf8' }).split('\n');
    expect(commands).toHaveLength(600);
    expect(outputs(commands.map(withPlainSpacing))).toEqual(outputs(commands));
  });
});

describe('variables', () => {
  test.each([
    ['$a/$a_b/${a}_b', 'x//x_b'],
    [`'$a'"$a"\\$a`, '$ax$a'],
    ['"\\"\\n\\\\"', '"\\n\\'],
    ['${no:-d}${empty:-e}${empty-f}${a:-g}', 'dex'],
    ['${no:+d}${empty:+e}${empty+f}${a:+g}', 'fg'],
    ['${no:-${a}${no:-"y z"}}', 'xy z'],
    ['${path#*/},${path##*/}', 'b/c.tar.gz,c.tar.gz'],
    ['${path%.*},${path%%.*},${path%z?}', 'a/b/c.tar,a/b/c,a/b/c.tar.gz'],
    ['${path/./-},${path//\\//_}', 'a/b/c-tar.gz,a_b_c.tar.gz'],
    ['5$', '5$'],
    ['/opt/bin:$PATH', `/opt/bin:${IMAGE_PATH}`],
  ])('%s is %s', (word, value) => {
    expect(envOf(`ENV a=x empty= path=a/b/c.tar.gz\nENV out="" \nENV out ${word}`).out).toBe(value);
  });

  test('one ENV sees the values from before it, and its old form takes the rest of the line', () => {
    expect(envOf('ENV a=1\nENV a=2 b=$a\nENV c $a  and = more')).toEqual({ a: '2', b: '1', c: '2  and = more' });
  });

  test('an ARG reaches RUN from its line on, yields to ENV, and is not kept', () => {
    const body = 'RUN a\nARG X=1 Y=2 Z\nENV Y=env\nRUN b';
    expect(actionsOf(body, { X: 'given', Y: 'given' }).map(({ env }) => Object.fromEntries(env))).toEqual([
      {},
      { X: 'given', Y: 'env' },
    ]);
    expect(envOf(body)).toEqual({ Y: 'env' });
  });

  test('an ARG before FROM names the base, and reaches the steps only if it is declared again', () => {
    const source = 'ARG BASE=devbox:1\nARG V=7\nFROM ${BASE}\nENV a=$V\nARG V TARGETARCH\nENV b=$V-$TARGETARCH';
    expect(new Planner(source, [['BASE', 'mine']]).from).toEqual({ image: 'mine', line: 3 });
    const { defaults, unusedArgs } = planOf(source, { V: '8', TYPO: '1', http_proxy: 'p' });
    expect(Object.fromEntries(defaults.envs)).toEqual({ a: '', b: '8-amd64' });
    expect(unusedArgs).toEqual(['TYPO']);
  });

  test("a template's settings carry into one that is built from it", () => {
    const inherited = { envs: [['PATH', '/mine']], cwd: '/app', user: 'dev' };
    const { steps, defaults } = planOf('FROM parent\nENV PATH=$PATH:/more\nWORKDIR sub', {}, inherited);
    expect(defaults).toEqual({ envs: [['PATH', '/mine:/more']], cwd: '/app/sub', user: 'dev' });
    expect(steps[0].action).toEqual({ kind: 'folder', path: '/app/sub', owner: 'dev' });
  });
});

describe('steps', () => {
  test('RUN is left to the shell, or to no shell in the JSON form', () => {
    const actions = actionsOf('ENV a=1\nRUN echo $a\nRUN ["echo", "$a"]\nRUN [ -d / ] && echo $((1 << 2))');
    expect(actions.map(({ command }) => command)).toEqual(['echo $a', ['echo', '$a'], '[ -d / ] && echo $((1 << 2))']);
  });

  test('COPY resolves its destination, owner and mode', () => {
    const body = 'ARG u=dev\nWORKDIR /app\nCOPY --chown=$u:5 --chmod=0640 ["a b", "../c"]\nCOPY x* y .';
    expect(actionsOf(body).slice(1)).toEqual([
      { kind: 'copy', sources: ['a b'], destination: '/c', owner: 'dev:5', mode: 0o640 },
      { kind: 'copy', sources: ['x*', 'y'], destination: '/app/' },
    ]);
  });

  test('a key follows the command, its variables, folder and user, and not a proxy', () => {
    const bodies = ['RUN a', 'RUN b', 'RUN a "  "', 'RUN a " "', 'RUN ["a"]', 'ENV x=1\nRUN a', 'ARG x=2\nRUN a'];
    const keys = [...bodies, 'USER 1\nRUN a', 'WORKDIR /x\nRUN a'].map((body) => digestsOf(body).at(-1));
    expect(new Set(keys).size).toBe(9);
    expect(digestsOf('RUN a\nENV later=1', { https_proxy: 'p' })).toEqual(digestsOf('RUN a'));
    expect(actionsOf('RUN a', { https_proxy: 'p' })[0].proxies).toEqual([['https_proxy', 'p']]);
  });
});

describe('refusals', () => {
  test.each([
    ...['ADD', 'CMD', 'ENTRYPOINT', 'EXPOSE', 'HEALTHCHECK', 'LABEL', 'ONBUILD', 'SHELL', 'VOLUME', 'RNU'].map(
      (keyword) => [`${keyword.toLowerCase()} x`, `${keyword} is not supported`],
    ),
    ['FROM devbox:1', 'a second FROM'],
    ['RUN --mount=type=cache,target=/x a', 'RUN --mount is not supported'],
    ['RUN <<EOF\necho\nEOF', 'here-documents'],
    ["RUN cat <<-'EOF' > x\nEOF", 'here-documents'],
    ['RUN', 'RUN needs an argument'],
    ['RUN []', 'RUN needs a command'],
    ['RUN ["a", 1]', 'only strings'],
    ['COPY --from=x a b', 'COPY --from is not supported'],
    ['COPY --chmod=u+x a b', 'octal'],
    ['COPY --chown a b', 'needs a value'],
    ['COPY a', 'a source and a destination'],
    ['ENV a', 'has no "="'],
    ['ENV a="b', 'not closed'],
    ['ENV a=${b', 'malformed'],
    ['ENV a=${b:1:2}', 'not supported'],
    ['ENV a=${b:?say which}x', 'is missing'],
    ['ENV a="${b:?say which}"', 'b: say which'],
    ['ENV a.b=c', 'letters, digits and underscores'],
    [`ENV a=${'x'.repeat(5000)}`, 'at most 4096 bytes'],
    [`ENV a=${'${a:-'.repeat(40)}${'}'.repeat(40)}`, 'nested'],
    ['USER a;b', 'is not USER'],
    ['WORKDIR $unset', 'is empty'],
  ])('%#: names the line and the cause', (instruction, cause) => {
    const source = `\uFEFF# note\r\n${FROM}RUN echo "a <<b" \\\r\n  c\r\n\r\n${instruction}\r\n`;
    expect(() => planOf(source)).toThrow(
      expect.objectContaining({
        code: 'invalid_request',
        message: expect.stringContaining(cause),
        details: expect.objectContaining({ line: 6 }),
      }),
    );
  });

  test('FROM comes first, once, for this platform, and steps are bounded', () => {
    expect(() => planOf('# nothing')).toThrow('line 1: there is no FROM');
    expect(() => planOf(`ARG a\nRUN b\n${FROM}`)).toThrow('line 2: only ARG may come before FROM');
    expect(() => planOf('FROM --platform=linux/arm64 x')).toThrow('line 1: the only platform');
    expect(actionsOf('RUN a\n'.repeat(STEPS_MAX))).toHaveLength(STEPS_MAX);
    expect(() => actionsOf('RUN a\n'.repeat(STEPS_MAX + 1))).toThrow(`line ${STEPS_MAX + 2}: a build may have`);
  });

  test('any text gives a plan or a 400', () => {
    const words = ['RUN ', 'ENV ', 'ARG ', 'COPY ', 'USER ', 'WORKDIR ', '--chown=', '<<', 'a', '=', '${', '\n', '\n'];
    const piece = fc.constantFrom(...words, ...' \t\r\\`"\'#$[]{}:-+?%/*,😀');
    let planned = 0;
    fc.assert(
      fc.property(fc.constantFrom(...words), fc.array(piece, { maxLength: 14 }), (first, pieces) => {
        try {
          planOf(FROM + first + pieces.join(''));
          planned++;
        } catch (error) {
          expect(error).toBeInstanceOf(TorporError);
        }
      }),
      { seed, numRuns: 5000 },
    );
    expect(planned).toBeGreaterThan(200);
  });
});

test('a wildcard matches what the same regular expression does, and without backtracking', () => {
  const parts = { a: 'a', b: 'b', '*': '.*', '?': '.', '[ab]': '[ab]', '[^a-b]': '[^a-b]', '\\*': '\\*' };
  const text = fc.string({ unit: fc.constantFrom('a', 'b', '*', '😀'), maxLength: 6 });
  fc.assert(
    fc.property(fc.array(fc.constantFrom(...Object.keys(parts)), { maxLength: 6 }), text, (pattern, name) => {
      const expected = new RegExp(`^${pattern.map((part) => parts[part]).join('')}$`, 'u').test(name);
      expect(new Glob(pattern.join(''), new Effort()).matches(name)).toBe(expected);
    }),
    { seed, numRuns: 3000 },
  );
  expect(new Glob(`${'*a'.repeat(100)}b`, new Effort()).matches('a'.repeat(250))).toBe(false);
});
