import type { Context, Hono } from 'hono';
import type { Flow } from '../../gateway/index.ts';
import { PASS_HEADER, peerPath } from '../../gateway/index.ts';
import { hasCode, TorporError } from '../../shared/errors.ts';
import { success } from '../../shared/http/answers.ts';
import { TUNNEL_PROTOCOL, Upgrade } from '../../shared/http/upgrade.ts';
import { guestPort } from '../../shared/network/ports.ts';
import { type Meter, splice } from '../../shared/network/splice.ts';
import { SANDBOX } from '../../shared/wire/guest-routes.ts';
import { HOST_PATHS } from '../../shared/wire/network.ts';
import type { Visit } from '../sandbox/gate.ts';
import type { HostedSandbox } from '../sandbox/hosted-sandbox.ts';
import type { Admitted } from './admitted.ts';
import { serveShell } from './shell.ts';

export interface Admission {
  hostedOf(id: string): HostedSandbox | undefined;
  /** The sandbox that a call has a ticket for, whether or not its guest runs. */
  ticketed(c: Context): HostedSandbox;
  /** Also needs the guest to run, and counts as activity. */
  admit(c: Context): Admitted;
}

async function joinToPort(c: Context, visit: Visit, flow: Flow | undefined, meter: Meter): Promise<Response> {
  if (!flow) throw new TorporError('too_many_requests', 'The sandbox has too many connections open.');
  try {
    const [upgrade, port] = [Upgrade.of(c, TUNNEL_PROTOCOL), guestPort(c.req.param('port') ?? '')];
    const guest = await visit.finish(() => visit.guest.connect(port));
    splice(flow.hold(guest), flow.hold(upgrade.accept()), meter);
    return c.body(null);
  } catch (error) {
    flow.cut();
    throw hasCode(error, 'not_found') ? new TorporError('guest_unreachable', error.message) : error;
  }
}

export function connectivityRoutes(app: Hono, { hostedOf, ticketed, admit }: Admission): void {
  app.get(`${SANDBOX}${HOST_PATHS.traffic}`, (c) => success(ticketed(c).connectivity.traffic));

  app.post(`${SANDBOX}${HOST_PATHS.apply}`, async (c) => {
    const { ownership, connectivity, authorizedKeys, buckets, gate } = ticketed(c);
    await ownership.refresh();
    connectivity.review();
    const guest = c.req.query('keys') && gate.enter()?.guest;
    if (guest) await authorizedKeys.install(guest, ownership.item.ssh_pubkeys);
    await buckets.apply();
    return success(connectivity.traffic);
  });

  app.post(`${SANDBOX}${HOST_PATHS.tunnel}/:port`, async (c) => {
    const { connectivity, authorizedKeys } = ticketed(c);
    const { visit, item } = admit(c);
    connectivity.review();
    // It may be for SSH, whose keys are written after a start. Any other use is no reason to fail over them.
    await authorizedKeys.install(visit.guest, item.ssh_pubkeys).catch(() => {});
    return joinToPort(c, visit, connectivity.tunnels.open(), visit.touch);
  });

  app.post(`${SANDBOX}${HOST_PATHS.preview}/:port`, (c) => {
    const { connectivity } = ticketed(c);
    if (connectivity.capped) throw new TorporError('unavailable', 'The sandbox has used up its bandwidth quota.');
    const { visit } = admit(c);
    const flow = connectivity.previews.open();
    // The token that the edge checked for. It may have been changed since, while the sandbox woke.
    const checked = c.req.query('token_hash') || undefined;
    const isAllowed = (): boolean => {
      const { item, capped } = connectivity;
      return item.ingress_enabled === true && item.ingress_token_hash === checked && !capped;
    };
    if (flow && !flow.permit(isAllowed)) {
      flow.cut();
      throw new TorporError('not_found', 'There is no such preview.');
    }
    return joinToPort(c, visit, flow, connectivity.meter('ingress_bytes'));
  });

  app.post(`${SANDBOX}${HOST_PATHS.shell}`, async (c) => {
    const upgrade = Upgrade.of(c, TUNNEL_PROTOCOL);
    await serveShell(admit(c), () => upgrade.accept());
    return c.body(null);
  });

  app.post(peerPath(':id'), async (c) => {
    const connectivity = hostedOf(c.req.param('id') ?? '')?.connectivity;
    if (!connectivity) throw new TorporError('unauthorized', 'The host found no valid pass.');
    await connectivity.admitPeer(c.req.header(PASS_HEADER) ?? '', () => Upgrade.of(c, TUNNEL_PROTOCOL).accept());
    return c.body(null);
  });
}
