// The loading, empty and error states of a page.
import type { ComponentChildren } from 'preact';
import { type Live, refresh } from '../live.ts';
import { explain } from '../session.ts';
import { Button } from './controls.tsx';
import { Icon, type IconName } from './icon.tsx';
import { Text } from './text.tsx';

export function Empty({ icon, title, children }: { icon: IconName; title: string; children?: ComponentChildren }) {
  return (
    <div class="card empty">
      <Icon name={icon} />
      <h2>{title}</h2>
      {children}
    </div>
  );
}

interface NoticeProps {
  text: string;
  tone?: 'error' | 'changing' | 'ready';
  children?: ComponentChildren;
}

export function Notice({ text, tone = 'error', children }: NoticeProps) {
  return (
    <div class={`notice ${tone}`} role={tone === 'error' ? 'alert' : undefined}>
      <Icon name={tone === 'ready' ? 'done' : 'alert'} />
      <p>
        <Text>{text}</Text>
      </p>
      {children}
    </div>
  );
}

/** Shows the newest answer, under a warning if it could not be renewed. */
export function Loaded<T>({ live, children }: { live: Live<T>; children: (value: T) => ComponentChildren }) {
  const { value, error } = live;
  const stale = value === undefined ? '' : ' What is shown may be out of date.';
  return (
    <>
      {error !== undefined && (
        <Notice text={`${explain(error)}${stale}`}>
          <Button onClick={refresh}>Try again</Button>
        </Notice>
      )}
      {value !== undefined && children(value)}
      {value === undefined && error === undefined && <p class="loading">Loading…</p>}
    </>
  );
}
