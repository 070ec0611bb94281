// What `torpor up`, `torpor serve` and `torpor host` refuse before they start anything.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import { kvmProblem } from '../../host-agent/system/cpu.ts';
import { programPath } from '../../shared/programs.ts';
import { Undo } from '../../shared/undo.ts';
import { startService } from '../support/services.ts';

const folder = mkdtempSync('/var/tmp/torpor-test-');
const [serveFile, hostFile, hostDir] = ['serve.env', 'host.env', 'host'].map((name) => join(folder, name));
const hostFlags = ['--listen', '127.0.0.1', '--port', '0', '--data-dir', hostDir, '--no-setup'];
const undo = new Undo();

/** Runs until its first line of output, or until it has logged that it is ready, and then stops it. */
async function run(program, args, env = {}, wrapper = []) {
  const [command, ...rest] = [...wrapper, process.execPath, programPath(program), ...args];
  const child = spawn(command, rest, {
    env: { ...process.env, TORPOR_LOG_LEVEL: 'info', TORPOR_VMM: undefined, ...env },
  });
  let stderr = '';
  createInterface(child.stderr).on('line', (line) => {
    stderr += `${line}\n`;
    if (line.includes('"message":"ready"') && args[0] !== 'serve') child.kill();
  });
  let stdout = '';
  createInterface(child.stdout).on('line', (line) => {
    stdout += `${line}\n`;
    if (args[1] !== 'init') child.kill();
  });
  const [code] = await once(child, 'close');
  return { stdout, stderr, code };
}

const torpor = (...args) => run('torpor', ...args);
const refusal = (pattern) => ({ code: 1, stdout: '', stderr: expect.stringMatching(pattern) });

/** The file as systemd hands it over. */
const environmentOf = (path) =>
  Object.fromEntries([...readFileSync(path, 'utf8').matchAll(/^(\w+)='(.*)'$/gm)].map((match) => match.slice(1)));

/** A host of the AWS stack runs the agent itself. */
const agentSettings = () => ({
  ...environmentOf(hostFile),
  TORPOR_HOST_ID: 'host-1',
  TORPOR_HOST_DATA_DIR: join(folder, 'agent'),
  TORPOR_HOST_RUN_DIR: join(folder, 'run'),
  TORPOR_HOST_PUBLISH_EARLY: '0',
});

function withVersion(path, version) {
  const copy = `${path}.${version ?? 'none'}`;
  const others = readFileSync(path, 'utf8').replace(/^TORPOR_SETTINGS_VERSION=.*\n/m, '');
  writeFileSync(copy, version ? `TORPOR_SETTINGS_VERSION='${version}'\n${others}` : others);
  return copy;
}

beforeAll(async () => {
  undo.add(() => rmSync(folder, { recursive: true, force: true }));
  const endpoints = await Promise.all(
    ['dynamodb', 'sqs', 's3'].map(async (kind) => {
      const service = await startService(kind);
      undo.add(service.stop);
      return [`--${kind}-endpoint`, service.address.endpoint];
    }),
  );
  const names = ['--table', 'own', '--bucket', 'own', '--queue-prefix', 'own'];
  expect((await torpor(['serve', 'init', '--config', serveFile, ...names, ...endpoints.flat()])).stderr).toBe('');
});
afterAll(() => undo.run());

describe('the version of the settings', () => {
  test('is in both files that init writes', () => {
    expect([serveFile, hostFile].map((path) => environmentOf(path).TORPOR_SETTINGS_VERSION)).toEqual(['1', '1']);
  });

  test('may be missing', async () => {
    const [serve, host] = [withVersion(serveFile), withVersion(hostFile)];
    const before = readFileSync(serve, 'utf8');
    expect((await torpor(['serve', 'init', '--config', serve])).code).toBe(0);
    expect(readFileSync(serve, 'utf8')).toBe(before);
    const { stdout } = await torpor(['serve', 'edge', '--config', serve, '--port', '0', '--json']);
    expect(JSON.parse(stdout)).toMatchObject({ parts: ['edge'] });
    // The id is checked once the file's key and table have been accepted.
    expect(await torpor(['host', '--config', host, ...hostFlags, '--id', 'a_b'])).toEqual(refusal(/^TORPOR_HOST_ID/));
  });

  test('is refused if it is newer, from a file or from the environment', async () => {
    const [serve, host] = [withVersion(serveFile, 2), withVersion(hostFile, 2)];
    const inFile = refusal(/^The settings in \S+\.env\.2 are from a newer Torpor.* is 2/);
    const inEnvironment = refusal(/The settings in the environment are from a newer Torpor/);
    const edge = ['serve', 'edge', '--port', '0'];
    expect(await torpor([...edge, '--config', serve], { TORPOR_SETTINGS_VERSION: '1' })).toEqual(inFile);
    expect(await torpor(['serve', 'init', '--config', serve])).toEqual(inFile);
    expect(await torpor(['host', '--config', host, ...hostFlags])).toEqual(inFile);
    expect(await torpor(edge, environmentOf(serve))).toEqual(inEnvironment);
    expect(await run('host-agent', [], { ...agentSettings(), ...environmentOf(host) })).toEqual(inEnvironment);
    expect(await torpor([...edge, '--config', withVersion(serveFile, 'two')])).toEqual(
      refusal(/must be a whole number/),
    );
  });
});

describe.skipIf(!kvmProblem())('without KVM', () => {
  const unasked = refusal(/does not fall back to emulation.*not a security boundary.*--vmm emulation/);
  const upFlags = ['up', '--json', '--port', '0', '--data-dir', join(folder, 'up')];

  test('torpor host refuses to join', async () => {
    expect(await torpor(['host', '--config', hostFile, ...hostFlags])).toEqual(unasked);
  });

  test('an agent that is started directly refuses to join', async () => {
    expect(await run('host-agent', [], agentSettings())).toEqual(unasked);
  });

  test('torpor up refuses to listen beyond loopback', async () => {
    // In a network namespace of its own, where that address reaches nobody.
    expect(await torpor([...upFlags, '--listen', '0.0.0.0'], {}, ['unshare', '--net'])).toEqual(unasked);
    expect(existsSync(join(folder, 'up'))).toBe(false);
  });

  test('torpor host joins when emulation is named, and warns', async () => {
    const flags = ['host', '--config', hostFile, ...hostFlags, '--vmm', 'emulation'];
    const { stderr, code } = await torpor(flags, { TORPOR_HOST_PUBLISH_EARLY: '0' });
    expect(stderr).toMatch(/^Warning: Guests run under emulation.*not a security boundary.*"message":"ready"/s);
    expect(code).toBe(0);
  });

  test('torpor up on loopback falls back, and says so', async () => {
    const { stdout, stderr, code } = await torpor(upFlags);
    const { emulated, warning } = JSON.parse(stdout);
    expect(warning).toMatch(`under emulation, because ${kvmProblem()}. Emulation is not a security boundary`);
    expect([emulated, code]).toEqual([true, 0]);
    expect(stderr).toContain(`Warning: ${warning}`);
  });
});
