// Every Node process of a test run loads this first. Few of them live long enough to earn back what V8 spends on
// optimising lukewarm code and on growing its heap step by step, and there is no spare core to do that on.
const { setFlagsFromString } = require('node:v8');

// Later versions of V8 have other flags.
if (process.versions.node.startsWith('20.')) {
  setFlagsFromString('--interrupt-budget=2000000');
  setFlagsFromString('--semi-space-growth-factor=16');
  setFlagsFromString('--no-parallel-scavenge');
}
