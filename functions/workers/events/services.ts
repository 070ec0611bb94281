import type { Dial } from '../../../shared/network/dial.ts';
import type { Secrets } from '../../../shared/secrets/secrets.ts';
import type { IntakeServices } from '../../control/events/accept.ts';
import type { Bus } from './bus.ts';

export interface DispatchServices extends IntakeServices {
  secrets: Secrets;
  dial: Dial;
  bus?: Bus;
}
