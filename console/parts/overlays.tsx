// The dialog and the toasts that are shown over a page.
import type { ComponentChildren } from 'preact';
import { useEffect, useId, useLayoutEffect, useRef, useState } from 'preact/hooks';
import { SECOND_MS } from '../../shared/units.ts';
import { refresh } from '../live.ts';
import { explain } from '../session.ts';
import { Button, ONE_PRESS } from './controls.tsx';
import { Notice } from './states.tsx';
import { Text } from './text.tsx';

const SUCCESS_TOAST_MS = 5 * SECOND_MS;
const TOASTS_MAX = 4;

interface DialogSpec {
  title: string;
  verb: string;
  dangerous?: boolean;
  content: ComponentChildren;
  /** Gets a reader of the form's fields, and gives a sentence that says what was done. */
  action: (field: (name: string) => string) => Promise<string>;
}

interface Toast {
  text: string;
  tone: 'ready' | 'error';
}

/** Set while `Overlays` is on the page. */
let page: { openDialog: (dialogSpec: DialogSpec) => void; tell: (toast: Toast) => void } | undefined;

export const openDialog = (dialogSpec: DialogSpec): void => page?.openDialog(dialogSpec);

/** Runs an action that needs no confirmation, and shows its outcome in a toast. */
export async function runAction(action: () => Promise<string>): Promise<void> {
  try {
    page?.tell({ text: await action(), tone: 'ready' });
  } catch (error) {
    page?.tell({ text: explain(error), tone: 'error' });
  }
  refresh();
}

function Dialog({ title, verb, dangerous, content, action, onClose }: DialogSpec & { onClose: () => void }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const heading = useId();
  const [busy, setBusy] = useState(false);
  const [refusal, setRefusal] = useState<string>();
  useLayoutEffect(() => dialog.current?.showModal(), []);

  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    if (busy) return;
    const form = new FormData(event.target as HTMLFormElement);
    setBusy(true);
    setRefusal(undefined);
    const outcome = (async () => action((name) => String(form.get(name) ?? '').trim()))();
    // A refusal goes beside the input that caused it, unless the dialog was closed meanwhile.
    const conclude = (): void => {
      dialog.current?.close();
      void runAction(() => outcome);
    };
    outcome.then(conclude, (error) => {
      if (!dialog.current?.open) return conclude();
      setBusy(false);
      setRefusal(explain(error));
    });
  };
  return (
    <dialog ref={dialog} aria-labelledby={heading} onClose={onClose}>
      <form class="stack" {...ONE_PRESS} onSubmit={submit}>
        <h2 id={heading}>
          <Text>{title}</Text>
        </h2>
        {content}
        {refusal && <Notice text={refusal} />}
        <div class="row end">
          <Button onClick={() => dialog.current?.close()}>{busy ? 'Hide' : 'Cancel'}</Button>
          <button type="submit" class={dangerous ? 'primary danger' : 'primary'} aria-disabled={busy}>
            {busy ? 'Working…' : verb}
          </button>
        </div>
      </form>
    </dialog>
  );
}

export function Overlays() {
  const [dialogSpec, setDialogSpec] = useState<DialogSpec>();
  const [toasts, setToasts] = useState<Toast[]>([]);
  const dismiss = (toast: Toast): void => setToasts((all) => all.filter((other) => other !== toast));
  useEffect(() => {
    page = {
      openDialog: setDialogSpec,
      tell(toast) {
        setToasts((all) => [...all, toast].slice(-TOASTS_MAX));
        if (toast.tone === 'ready') setTimeout(() => dismiss(toast), SUCCESS_TOAST_MS);
      },
    };
    return () => {
      page = undefined;
    };
  }, []);
  const forget = (): void => setDialogSpec((now) => (now === dialogSpec ? undefined : now));
  return (
    <>
      {dialogSpec && <Dialog key={dialogSpec} {...dialogSpec} onClose={forget} />}
      <div class="toasts" role="status">
        {toasts.map((toast) => (
          <Notice key={toast} {...toast}>
            <Button icon="close" subject="this message" onClick={() => dismiss(toast)}>
              Dismiss
            </Button>
          </Notice>
        ))}
      </div>
    </>
  );
}
