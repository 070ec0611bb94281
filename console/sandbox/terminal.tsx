import { useEffect, useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { Sandbox } from '../../sdk/index.ts';
import type { InputState } from '../../sdk/sandbox/terminal-input.ts';
import { isEndingOrEnded } from '../../shared/lifecycle.ts';
import { refresh } from '../live.ts';
import { Button } from '../parts/controls.tsx';
import { Empty, Notice } from '../parts/states.tsx';
import { explain } from '../session.ts';
import type { Shell } from './shell.ts';

const LEAVE_KEY = 'F6';
const KEYS_DELAYED = 'Torpor does not answer. What you type is kept, and sent when it does.';
const KEYS_LOST = 'Some keys may not have arrived, so no more are sent. Check the line, or drop it with Ctrl+C.';

/** The shell outlives the page, so the tab remembers which one is its own. */
const storedAs = ({ id }: Sandbox): string => `torpor.v1.shell.${id}`;

function Screen({ sandbox, onAgain }: { sandbox: Sandbox; onAgain: () => void }) {
  const element = useRef<HTMLDivElement>(null);
  const readerBox = useRef<HTMLInputElement>(null);
  const [shell, setShell] = useState<Shell>();
  const [trouble, setTrouble] = useState<string>();
  const [typing, setTyping] = useState<InputState>({ is: 'flowing' });
  const { status, auto_resume } = sandbox.info;

  useEffect(() => {
    const left = new AbortController();
    const run = async (): Promise<void> => {
      const { Shell } = await import('./shell.ts');
      if (!element.current) return;
      const opened: Shell = new Shell({
        sandbox,
        element: element.current,
        processId: sessionStorage.getItem(storedAs(sandbox)),
        onAttached(id) {
          sessionStorage.setItem(storedAs(sandbox), id);
          setShell(opened);
          refresh();
        },
        onTyping: setTyping,
        leave: { key: LEAVE_KEY, action: () => readerBox.current?.focus() },
        signal: left.signal,
      });
      await opened.run();
      sessionStorage.removeItem(storedAs(sandbox));
      setTrouble('The shell has exited.');
    };
    run().catch((error) => setTrouble(explain(error)));
    return () => left.abort();
  }, []);
  useLayoutEffect(() => {
    if (shell) shell.isAwake = status === 'running';
  }, [shell, status]);

  const typeOn = (): void => {
    shell?.typing.carryOn();
    shell?.screen.focus();
  };
  const asleep = `The sandbox is ${status}, and this shell with it. ${auto_resume ? 'Type to wake it.' : 'Resume it to go on.'}`;
  const state = !shell
    ? 'Connecting…'
    : status === 'paused'
      ? asleep
      : 'The shell lives on when you leave, and through a pause.';
  return (
    <>
      {trouble && (
        <Notice tone="changing" text={trouble}>
          <Button onClick={onAgain}>Open again</Button>
        </Notice>
      )}
      {!trouble && typing.is === 'stopped' && (
        <Notice text={`${explain(typing.error)} ${KEYS_LOST}`}>
          <Button onClick={typeOn}>Go on typing</Button>
        </Notice>
      )}
      <div class="screen">
        <div ref={element} />
      </div>
      <div class="row wide muted">
        <p role="status">{trouble || typing.is === 'stopped' ? '' : typing.is === 'delayed' ? KEYS_DELAYED : state}</p>
        <p class="end">
          <kbd>{LEAVE_KEY}</kbd> leaves the terminal
        </p>
        <label class="check">
          <input
            ref={readerBox}
            type="checkbox"
            onChange={({ currentTarget }) => {
              if (shell) shell.screen.options.screenReaderMode = currentTarget.checked;
            }}
          />
          Screen reader mode
        </label>
      </div>
    </>
  );
}

/** Looking at a page must not wake a sandbox, so one that is not running waits to be asked. */
function Opener({ sandbox }: { sandbox: Sandbox }) {
  const { status, auto_resume } = sandbox.info;
  const [openings, setOpenings] = useState(status === 'running' ? 1 : 0);
  const open = (): void => setOpenings(openings + 1);
  if (openings > 0) return <Screen key={openings} sandbox={sandbox} onAgain={open} />;
  const sleeps = status === 'paused' || status === 'pausing';
  return (
    <Empty icon="terminal" title={`The sandbox is ${status}`}>
      {sleeps && (
        <p>
          {auto_resume ? 'A terminal wakes it, which starts the meter.' : 'Calls do not wake it, so resume it first.'}
        </p>
      )}
      <Button look="primary" off={sleeps && !auto_resume} onClick={open}>
        Open a terminal
      </Button>
    </Empty>
  );
}

export function TerminalTab({ sandbox }: { sandbox: Sandbox }) {
  const { status, rolled_back_at } = sandbox.info;
  if (isEndingOrEnded(status) || status === 'error') {
    return (
      <Empty icon="terminal" title="There is no terminal">
        <p>{status === 'error' ? 'Resume the sandbox first.' : 'The sandbox has ended.'}</p>
      </Empty>
    );
  }
  // After a rollback, what is on the screen never happened.
  return <Opener key={rolled_back_at ?? 'never'} sandbox={sandbox} />;
}
