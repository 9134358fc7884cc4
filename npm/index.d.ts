/** Milliseconds, or a time with a unit, such as `'30s'`, `'1h'` or `'7d'`. */
export type Duration = number | string;

/** A value of Redis's `maxmemory-policy`. */
export type MemoryPolicy =
  'noeviction' | 'volatile-ttl' | `${'allkeys' | 'volatile'}-${'lru' | 'lfu' | 'random'}`;

/** The options of each test runner's set-up. */
export interface Options {
  /** The real servers that tests may reach, each as `HOST:PORT`, or as `HOST` for any port. */
  allow?: string | readonly string[];
  /** Decides `Math.random` and random ids. The default is 0. */
  seed?: number;
  /**
   * When the clock starts. By default that is the last midnight UTC, or the real present if a
   * server is allowed.
   */
  start?: string | Date;
}

/** The simulation that a test runs in. */
export interface Sim {
  /** Lets time pass until nothing more can happen, schedulers and heartbeats aside. */
  settle(): Promise<void>;
  /** Lets this much virtual time pass. */
  advance(duration: Duration): Promise<void>;
  /**
   * Stops a Worker as if its process had been killed. Its jobs stay active until they stall, and
   * its connections to databases are dropped.
   */
  crash(worker: { close(force?: boolean): Promise<void> }): Promise<void>;
  /** Drops every Redis connection, and refuses new ones for this long. It resolves at once. */
  outage(duration: Duration): Promise<void>;
  /**
   * Kills Redis, and starts it again after `duration`. It loses its scripts, and the writes of the
   * span `lose` before now, or with `'all'` its data. It resolves at once.
   */
  restartRedis(duration: Duration, lose?: Duration | 'all'): Promise<void>;
  /**
   * Promotes a replica that lacks the writes of the span `lose` before now. Open connections stay
   * on the old primary, now read-only, and are dropped after `duration`. It resolves at once.
   */
  failover(duration: Duration, lose?: Duration): Promise<void>;
  /** Sets Redis's `maxmemory`, in bytes or such as `'4mb'`, and its policy. 0 lifts the limit. */
  limitMemory(size: number | string, policy?: MemoryPolicy): Promise<void>;
  /** Lets this file's tests reach one more real server, given as `HOST:PORT`. */
  allow(address: string): Promise<void>;
  /** Says what has happened to the jobs so far, and why. */
  explain(): Promise<string>;
  /** Writes the run so far to a file, for `npx flowsim report FILE`. */
  save(file: string): Promise<void>;
}

export declare const sim: Sim;

/** A kind of fault. A search tries all of them by default, but for `'data-loss'`. */
export type Vary =
  | 'crashes'
  | 'failures'
  | 'freezes'
  | 'outages'
  | 'shutdowns'
  | 'hangs'
  | 'durations'
  | 'order'
  | 'data-loss';

export interface ExploreOptions {
  /**
   * The functions that start your service, by name, as in `() => import('../src/api')`. A crash
   * stops all that one has started, and it is called again with fresh copies of your own modules.
   */
  processes: Record<string, () => unknown>;
  /** Resets whatever outlives a run, such as a database. Redis is emptied for you. */
  beforeRun?: () => unknown;
  /** Uses the service once its processes are up, and asserts what must hold whatever goes wrong. */
  run: (sim: Sim) => unknown;
  vary?: readonly Vary[];
  /** Globs for the names of the jobs that may fail on every attempt. By default, all children. */
  mayFail?: string | readonly string[];
  /** The most faults in one run. The default is 1. */
  maxFaults?: number;
  /** The most runs. The default is 1,000. */
  maxRuns?: number;
  seed?: number;
  start?: string | Date;
  /** Makes one run in place of a search, with the value that a find has printed. */
  replay?: object;
}

export interface Exploration {
  runs: number;
  /** Whether each fault that was asked for was tried at every effect. */
  exhaustive: boolean;
  /** What was tried and what was left out, in a few lines. */
  coverage: string;
}

/**
 * Runs a test again and again, with a different fault each time. It rejects if an assertion fails
 * or a flow ends stuck or lost, and says at which line the fault hit.
 */
export declare function explore(options: ExploreOptions): Promise<Exploration>;
