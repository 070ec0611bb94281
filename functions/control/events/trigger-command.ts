import type { Command } from '../../../shared/protocols/host/calls.ts';
import type { TriggerCommand } from '../../../shared/wire/triggers.ts';
import type { RunItem } from '../store/trigger-runs.ts';

/** Takes the event's size and the command. Its own name is the run's id. */
const GATE = `file=$(mktemp) && exec 3>"$file" 4<"$file" && rm "$file" && head -c "$1" >&3 && read -r go || exit 125
shift
exec "$@" <&4 3>&- 4<&-`;

type About = Pick<RunItem, 'id' | 'trigger_name' | 'event_id' | 'source'>;

export function gated(command: TriggerCommand, run: About, eventBytes: number): Command {
  return {
    ...command,
    cmd: '/bin/sh',
    args: ['-c', GATE, run.id, `${eventBytes}`, command.cmd, ...(command.args ?? [])],
    env: {
      ...command.env,
      TORPOR_TRIGGER: run.trigger_name,
      TORPOR_RUN_ID: run.id,
      TORPOR_EVENT_ID: run.event_id,
      TORPOR_EVENT_SOURCE: run.source,
    },
  };
}

export function forkLabels(trigger: string, runId: string): Record<string, string> {
  return { 'torpor.trigger': trigger, 'torpor.run': runId };
}
