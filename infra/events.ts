import { Duration } from 'aws-cdk-lib';
import { EventBus, type IEventBus } from 'aws-cdk-lib/aws-events';
import { type Function as Lambda, RecursiveLoop } from 'aws-cdk-lib/aws-lambda';
import { Construct } from 'constructs';
import { ACCESS } from './access.ts';
import type { Deployment } from './deployment.ts';
import { consume, newFunction, newScheduled } from './function.ts';
import { allow } from './grants.ts';

/** The dispatcher runs every minute and polls for most of it, so that an event is sent within a second or two. */
const WATCH = { TORPOR_EVENT_WATCH_SECONDS: '55' };

/** The workers that carry out triggers' runs, and that send lifecycle events to the bus and to webhooks. */
export class Events extends Construct {
  readonly bus: IEventBus;
  readonly functions: Lambda[];

  constructor(scope: Construct, id: string, deployment: Deployment, bus?: IEventBus) {
    super(scope, id);
    this.bus = bus ?? new EventBus(this, 'Bus', { eventBusName: deployment.name });
    const runner = newFunction(this, 'TriggerRunner', deployment, {
      program: 'workers-lambda',
      exported: 'triggerRunner',
      access: ACCESS.triggerRunner,
      timeout: Duration.minutes(15),
      // It queues a run for itself again whenever that has to wait, which Lambda would take for a runaway loop.
      recursiveLoop: RecursiveLoop.ALLOW,
    });
    // One at a time, so that a long run holds up no other.
    consume(runner, deployment.queues.runs, 1);
    const dispatcher = newScheduled(this, 'EventDispatcher', deployment, {
      program: 'workers-lambda',
      exported: 'eventDispatcher',
      access: ACCESS.eventDispatcher,
      timeout: Duration.minutes(3),
      memoryMib: 256,
      defaults: WATCH,
      settings: { TORPOR_EVENT_BUS: this.bus.eventBusArn },
    });
    allow(dispatcher, ['events:PutEvents'], [this.bus.eventBusArn]);
    this.functions = [runner, dispatcher];
  }
}
