import type { Command } from 'commander';
import { ago } from '../../shared/figures.ts';
import { connect } from '../client/connect.ts';
import { show, showTable, table } from '../client/output.ts';
import { define, forEachRef, group } from './define.ts';

export function addNetworkCommands(program: Command): void {
  const examples = ['network create backend', 'network join backend db my-agent'];
  const network = group(program, 'network', 'Let sandboxes reach one another.', examples);

  define(network, 'create <name>', 'Create a private network.', examples).action(async (name, flags) =>
    show(flags, await connect().networks.create(name), name),
  );

  define(network, 'ls [network]', "List networks, or one's members.", ['network ls backend']).action(
    async (ref, flags) => {
      const { networks } = connect();
      if (!ref) {
        const all = await networks.list().all();
        const hint = 'No networks. `torpor network create NAME` makes one.';
        return showTable(flags, all, { NAME: (n) => n.name, CREATED: (n) => ago(n.created_at), ID: (n) => n.id }, hint);
      }
      const found = await networks.get(ref);
      show(flags, found, table(found.members ?? [], { NAME: (m) => m.name, STATUS: (m) => m.status, IP: (m) => m.ip }));
    },
  );

  for (const [verb, about] of [
    ['join', 'Put sandboxes on a network.'],
    ['leave', 'Take sandboxes off a network.'],
  ] as const) {
    define(network, `${verb} <network> <sandbox...>`, about, [`network ${verb} backend db`]).action(
      (name, refs, flags) =>
        forEachRef(flags, refs, 'Changing', async (torpor, ref) => {
          const sandbox = await torpor.sandboxes.get(ref);
          await sandbox.network[verb](name);
          return sandbox.refresh();
        }),
    );
  }

  define(network, 'rm <network...>', 'Delete networks that have no members.', ['network rm backend']).action(
    (refs, flags) => forEachRef(flags, refs, 'Deleting', (torpor, ref) => torpor.networks.delete(ref)),
  );
}
