// Makes Date, performance.now and process.hrtime read the run's clock.
const { patch } = require('./patching.cjs');
const { state, spend } = require('./turns.cjs');

// Code takes no virtual time, so a loop that watches the clock would never end. Once it has read
// the clock this many times in a row, further reads move it.
const FREE_READS = 50_000;
const READS_PER_MILLISECOND = 100;

function now() {
  if (++state.clockReads === FREE_READS + READS_PER_MILLISECOND) {
    state.clockReads = FREE_READS;
    spend(1);
  }
  return state.now;
}

/** @param {DateConstructor} RealDate */
function virtualDate(RealDate) {
  /** @param {unknown[]} args */
  function VirtualDate(...args) {
    if (!new.target) return new RealDate(now()).toString();
    return Reflect.construct(RealDate, args.length > 0 ? args : [now()], new.target);
  }
  Object.defineProperties(VirtualDate, Object.getOwnPropertyDescriptors(RealDate));
  patch(RealDate.prototype, 'constructor', () => VirtualDate);
  return Object.assign(VirtualDate, { now });
}

/** @param {typeof globalThis} global */
function install(global) {
  const origin = state.now;
  const elapsed = () => now() - origin;

  function hrtime([seconds, nanoseconds] = [0, 0]) {
    const time = elapsed() - seconds * 1e3 - Math.round(nanoseconds / 1e6);
    return [Math.floor(time / 1e3), (time % 1e3) * 1e6];
  }
  hrtime.bigint = () => BigInt(elapsed()) * 1_000_000n;

  patch(global, 'Date', virtualDate);
  patch(global.performance, 'now', () => elapsed);
  patch(global.performance, 'timeOrigin', () => origin);
  patch(global.process, 'hrtime', () => hrtime);
  patch(global.process, 'uptime', () => () => elapsed() / 1e3);
}

module.exports = { install };
