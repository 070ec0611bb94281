import type { ComponentChildren } from 'preact';
import { ago } from '../../shared/figures.ts';
import { isTransitional, type Status } from '../../shared/lifecycle.ts';
import { moment, visible } from '../format.ts';

/** For whatever a user or a guest wrote. */
export function Text({ children }: { children: string }) {
  return <bdi>{visible(children)}</bdi>;
}

export function Ago({ time }: { time: string }) {
  return (
    <time dateTime={time} title={moment(time)}>
      {ago(time)}
    </time>
  );
}

export function Badge({ tone, children = tone }: { tone: string; children?: string }) {
  return <span class={`status ${tone}`}>{children}</span>;
}

export function StatusBadge({ status }: { status: Status }) {
  return <Badge tone={isTransitional(status) ? 'changing' : status}>{status}</Badge>;
}

export function Labels({ labels, max = Infinity }: { labels?: Record<string, string>; max?: number }) {
  const all = Object.entries(labels ?? {});
  if (all.length === 0) return null;
  return (
    <ul class="labels" aria-label="Labels">
      {all.slice(0, max).map(([key, value]) => (
        <li key={key}>
          <Text>{key}</Text>=<Text>{value}</Text>
        </li>
      ))}
      {all.length > max && <li>+{all.length - max}</li>}
    </ul>
  );
}

export function Stat({ name, unit, children }: { name: string; unit?: string; children: ComponentChildren }) {
  return (
    <div>
      <dt>{name}</dt>
      <dd>
        {children ?? '–'} {unit && children !== undefined && <small>{unit}</small>}
      </dd>
    </div>
  );
}

export function Meter({ share, children }: { share: number; children: ComponentChildren }) {
  return (
    <>
      {children}
      <span class="meter" aria-hidden="true">
        <span style={{ width: `${100 * share}%` }} />
      </span>
    </>
  );
}
