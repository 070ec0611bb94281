import type { Torpor } from '../sdk/index.ts';
import { MIB } from '../shared/units.ts';
import type { HostView } from '../shared/wire/fleet.ts';
import { bytes } from './format.ts';
import { useLive } from './live.ts';
import { Button } from './parts/controls.tsx';
import { openDialog, runAction } from './parts/overlays.tsx';
import { Empty, Loaded } from './parts/states.tsx';
import { Ago, Badge, Meter, Text } from './parts/text.tsx';
import { useTitle } from './route.ts';
import type { Session } from './session.ts';

function HostRow({ torpor, host }: { torpor: Torpor; host: HostView }) {
  const used = host.total_mib - host.free_mib;
  const drain = (): void =>
    openDialog({
      title: `Drain ${host.id}?`,
      verb: 'Drain',
      content: <p>It takes no new sandboxes, and those that it has will leave it.</p>,
      action: () => torpor.hosts.drain(host.id, { wait: false }).then(() => `${host.id} takes no new sandboxes.`),
    });
  const restore = () => runAction(() => torpor.hosts.undrain(host.id).then(() => `${host.id} takes sandboxes again.`));
  return (
    <tr>
      <td class="wraps">
        <span class="name">{host.id}</span>
        {host.problem && (
          <p class="muted">
            <Text>{host.problem}</Text>
          </p>
        )}
      </td>
      <td>
        <Badge tone={host.status}>{host.drained ? 'drained' : host.status}</Badge>
      </td>
      <td>
        <Meter share={used / host.total_mib}>
          {bytes(used * MIB)} <span class="muted">of {bytes(host.total_mib * MIB)}</span>
        </Meter>
      </td>
      <td class="number">{host.vm_count}</td>
      <td class="optional wraps muted">
        <Text>{host.vmm}</Text>
      </td>
      <td class="optional muted">
        <Ago time={host.heartbeat_at} />
      </td>
      <td class="number">
        {host.status !== 'dead' && (
          <Button onClick={host.status === 'active' ? drain : restore}>
            {host.status === 'active' ? 'Drain' : 'Stop draining'}
          </Button>
        )}
      </td>
    </tr>
  );
}

function HostTable({ torpor }: { torpor: Torpor }) {
  const live = useLive('hosts', (signal) => torpor.hosts.list({ signal }).all());
  return (
    <Loaded live={live}>
      {(hosts) =>
        hosts.length === 0 ? (
          <Empty icon="host" title="No host has joined">
            <p>Sandboxes cannot start until a host agent runs.</p>
          </Empty>
        ) : (
          <div class="card flush">
            <table aria-label="Hosts">
              <thead>
                <tr>
                  <th>Host</th>
                  <th>Status</th>
                  <th>Memory reserved</th>
                  <th class="number">Sandboxes</th>
                  <th class="optional">VMM</th>
                  <th class="optional">Last heard</th>
                  <th aria-label="Actions" />
                </tr>
              </thead>
              <tbody>
                {hosts.map((host) => (
                  <HostRow key={host.id} torpor={torpor} host={host} />
                ))}
              </tbody>
            </table>
          </div>
        )
      }
    </Loaded>
  );
}

export function Hosts({ torpor, identity }: Session) {
  useTitle('Hosts');
  return (
    <>
      <h1>Hosts</h1>
      {identity.operator ? (
        <HostTable torpor={torpor} />
      ) : (
        <Empty icon="host" title="Hosts are for operators">
          <p>Sign in with an operator key to see the machines that sandboxes run on.</p>
        </Empty>
      )}
    </>
  );
}
