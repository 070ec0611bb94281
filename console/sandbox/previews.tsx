import { useState } from 'preact/hooks';
import type { Sandbox } from '../../sdk/index.ts';
import { isEndingOrEnded } from '../../shared/lifecycle.ts';
import { Button, Field } from '../parts/controls.tsx';
import { openDialog } from '../parts/overlays.tsx';

const FIRST_PORT = '3000';
const ACCESS = {
  private: 'Whoever has a link',
  public: "Anyone who knows the sandbox's id",
  off: 'Nobody',
};
type Access = keyof typeof ACCESS;

function accessOf({ info }: Sandbox): Access {
  return !info.ingress_enabled ? 'off' : info.ingress_token_required ? 'private' : 'public';
}

function askToChange(sandbox: Sandbox): void {
  const present = accessOf(sandbox);
  openDialog({
    title: `Previews of ${sandbox.name}`,
    verb: 'Save',
    content: (
      <>
        <Field label="Who may visit its ports" hint="A visit can wake the sandbox, which starts the meter.">
          {(links) => (
            <select {...links} name="access">
              {Object.entries(ACCESS).map(([access, text]) => (
                <option key={access} value={access} selected={access === (present === 'off' ? 'private' : present)}>
                  {text}
                </option>
              ))}
            </select>
          )}
        </Field>
        {sandbox.info.ingress_token_required && (
          <label class="check">
            <input type="checkbox" name="rotate" /> End the links that have been given out
          </label>
        )}
      </>
    ),
    async action(field) {
      const access = field('access') as Access;
      if (field('rotate')) await sandbox.network.rotatePreviewToken();
      await sandbox.update(
        access === 'off' ? { ingress_enabled: false } : { ingress_enabled: true, ingress_access: access },
      );
      return `The previews of ${sandbox.name} are ${access}.`;
    },
  });
}

export function Previews({ sandbox }: { sandbox: Sandbox }) {
  const [port, setPort] = useState(FIRST_PORT);
  const access = accessOf(sandbox);
  const hasPort = /^\d+$/.test(port) && Number(port) >= 1 && Number(port) <= 65535;
  if (isEndingOrEnded(sandbox.status)) return <>Off</>;
  return (
    <div class="previews">
      <div class="row">
        {{ private: 'Private', public: 'Public', off: 'Off' }[access]}
        <Button look="quiet" onClick={() => askToChange(sandbox)}>
          Change
        </Button>
      </div>
      {sandbox.info.preview_url && (
        <div class="row">
          <input
            aria-label="Port"
            inputMode="numeric"
            value={port}
            onInput={({ currentTarget }) => setPort(currentTarget.value.trim())}
          />
          {hasPort && (
            <a class="button" href={sandbox.network.previewUrl(Number(port))} target="_blank" rel="noreferrer">
              Open this port
            </a>
          )}
        </div>
      )}
    </div>
  );
}
