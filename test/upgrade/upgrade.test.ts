// The parts share the release's build and its cache, so they run one after the other.
import { describe } from 'vitest';

describe('a release that was stopped', () => import('./stopped.suite.ts'));
describe('a release that was killed', () => import('./killed.suite.ts'));
describe("a release's settings files", () => import('./settings.suite.ts'));
describe("a release's guest agent", () => import('../guest/older-agent.suite.ts'));
