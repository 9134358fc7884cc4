import type { Options } from './index.js';

/** Makes jest run each test file in virtual time, with a simulated Redis. */
export declare function withFlowsim<Config extends object>(
  config: Promise<Config> | (() => Config | Promise<Config>),
  options?: Options,
): () => Promise<Config>;
export declare function withFlowsim<Config extends object>(
  config?: Config,
  options?: Options,
): Config;
