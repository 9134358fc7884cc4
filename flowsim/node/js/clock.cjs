// Makes every clock that JavaScript can read follow the run's.
const { patch, patchGetter } = require('./patching.cjs');
const { state, spend } = require('./turns.cjs');

// Code takes no virtual time, so a loop that watches the clock would never end. Reading the clock
// many times in a row therefore moves it, at about the rate of real reads.
const READS_PER_MILLISECOND = 25_000;
// After 50 million reads it can only be such a loop, so the clock speeds up to end it sooner.
const STEPS_AT_THE_REAL_RATE = 2000;
const GROWTH = 1.0025;

/** Milliseconds since the start of the run. */
function sinceStart() {
  if (++state.clockReads % READS_PER_MILLISECOND === 0) {
    const steps = state.clockReads / READS_PER_MILLISECOND - STEPS_AT_THE_REAL_RATE;
    spend(steps > 0 ? Math.ceil(GROWTH ** steps) : 1);
  }
  return state.now;
}

function now() {
  return state.epoch + sinceStart();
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

/** Formatting with no date means the present. @param {Intl.DateTimeFormat} prototype */
function patchIntl(prototype) {
  patch(prototype, 'formatToParts', (formatToParts) => {
    /** @this {unknown} */
    return function (date = now()) {
      return formatToParts.call(this, date);
    };
  });
  patchGetter(
    prototype,
    'format',
    (format) =>
      (date = now()) =>
        format(date),
  );
}

/** @param {any} Temporal */
function patchTemporal(Temporal) {
  const instant = () => Temporal.Instant.fromEpochMilliseconds(now());
  const zoned = (zone = Temporal.Now.timeZoneId()) => instant().toZonedDateTimeISO(zone);
  patch(Temporal.Now, 'instant', () => instant);
  patch(Temporal.Now, 'zonedDateTimeISO', () => zoned);
  for (const part of ['Date', 'DateTime', 'Time']) {
    patch(Temporal.Now, `plain${part}ISO`, () => (/** @type {unknown} */ zone) => {
      return zoned(zone)[`toPlain${part}`]();
    });
  }
}

/** @param {typeof globalThis.performance} performance @param {() => number} elapsed */
function patchMarks(performance, elapsed) {
  patch(performance, 'mark', (mark) => (/** @type {string} */ name, /** @type {any} */ options) => {
    return mark.call(performance, name, { ...options, startTime: options?.startTime ?? elapsed() });
  });
  patch(performance, 'measure', (measure) => {
    /** @param {string} name @param {any} from @param {string} [to] */
    return (name, from, to) => {
      const options = typeof from === 'object' ? { ...from } : { start: from };
      if (options.duration === undefined) options.end ??= to ?? elapsed();
      return measure.call(performance, name, options);
    };
  });
}

/** @param {typeof globalThis} global */
function install(global) {
  const origin = state.now;
  const elapsed = () => sinceStart() - origin;

  function hrtime([seconds, nanoseconds] = [0, 0]) {
    const time = elapsed() - seconds * 1e3 - Math.round(nanoseconds / 1e6);
    return [Math.floor(time / 1e3), (time % 1e3) * 1e6];
  }
  hrtime.bigint = () => BigInt(elapsed()) * 1_000_000n;

  patch(global, 'Date', virtualDate);
  patch(global.performance, 'now', () => elapsed);
  patchGetter(global.performance, 'timeOrigin', () => state.epoch + origin);
  patch(global.process, 'hrtime', () => hrtime);
  patch(global.process, 'uptime', () => () => elapsed() / 1e3);
  patchMarks(global.performance, elapsed);
  patchIntl(global.Intl.DateTimeFormat.prototype);
  if ('Temporal' in global) patchTemporal(global.Temporal);
}

module.exports = { install, now };
