import type { Options } from './index.js';

/** A vitest plugin that runs each test file in virtual time, with a simulated Redis. */
declare function flowsim(options?: Options): { name: string };

export = flowsim;
