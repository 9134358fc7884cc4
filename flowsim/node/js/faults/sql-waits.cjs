// Reports each statement that is sent with pg, or with an ORM that is built on it, as a wait.
// Other drivers are seen at their sockets.
const { AsyncResource } = require('node:async_hooks');
const { override } = require('../patching.cjs');
const { ask } = require('../turns.cjs');
const { noteUse } = require('./dropping.cjs');
const { QUIET, current, currentLife } = require('./life.cjs');
const { backInOwnCode, calledFromHere, waitHere } = require('./places.cjs');
const { running } = require('./waiter.cjs');

const READ = /^(SELECT|SHOW|BEGIN|START|ROLLBACK|SAVEPOINT|SET)\b/i;
const CHANGE_OF_ROWS = /^(INSERT|UPDATE|DELETE|MERGE)$/;
// The verb and its table say which statement it is, and leave out the values.
const VERB_AND_TABLE = /^(update\s+[\w".]+|(insert\s+into|delete\s+from)\s+[\w".]+|\w+)/i;

/** @param {any} client */
function watchPgClient(client) {
  let hasChanges = false; // in its transaction
  /** Whether a statement has left the database as it was. @param {any} result */
  function changedNothing({ command, rowCount }) {
    if (command === 'BEGIN' || command === 'START') hasChanges = false;
    if (command === 'COMMIT') return !hasChanges;
    const isIdle = READ.test(command ?? '') || (CHANGE_OF_ROWS.test(command) && rowCount === 0);
    hasChanges ||= !isIdle;
    return isIdle;
  }

  override(client, 'query', (/** @type {any[]} */ ...args) => {
    const { query } = Object.getPrototypeOf(client);
    const waiter = running();
    const isStreamed = typeof args[0]?.submit === 'function' || !!args[0]?.callback;
    if (waiter && isStreamed) ask('BlindSpot', { what: "pg's cursors, streams and query objects" });
    if (!waiter || isStreamed || !args[0]) return query.apply(client, args);
    const text = String(args[0].text ?? args[0]).trim();
    const name = (VERB_AND_TABLE.exec(text)?.[0] ?? 'SQL').replace(/\s+/g, ' ');
    const wait = waitHere(READ.test(text) ? 'read' : 'write', 'sql', name);
    noteUse(client.connection?.stream ?? client, currentLife());

    /** @param {(result: unknown) => void} resolve @param {(error: Error) => void} reject */
    function send(resolve, reject) {
      const fault = waiter?.begin(wait);
      if (fault?.error) process.nextTick(reject, fault.error);
      if (fault) return;
      query.call(
        client,
        args[0],
        args[1],
        (/** @type {any} */ error, /** @type {any} */ result) => {
          if (error) return waiter?.pass('after-wait', wait, () => reject(error));
          const kind = changedNothing(result) ? 'read' : 'write';
          waiter?.pass('after-wait', { ...wait, kind }, () => resolve(result), reject);
        },
      );
    }
    const at = args.findIndex((arg) => typeof arg === 'function');
    if (at < 0) return new Promise(send);
    const callback = AsyncResource.bind(args.splice(at, 1)[0]);
    const answer = (/** @type {unknown[]} */ ...outcome) =>
      backInOwnCode(() => callback(...outcome));
    return send((result) => answer(null, result), answer);
  });
}

/** @param {any} pool */
function watchPgPool(pool) {
  const home = current.getStore()?.process;
  override(pool, 'query', (/** @type {unknown[]} */ ...args) => {
    const call = () => Object.getPrototypeOf(pool).query.apply(pool, args);
    return running() ? calledFromHere({}, call) : call();
  });
  override(pool, 'connect', (/** @type {any} */ callback) => {
    const { connect } = Object.getPrototypeOf(pool);
    if (!running()) return connect.call(pool, callback);
    // pg would run the callback in the async context of the job that released a client. Binding it
    // keeps it in the context of the job that asked for one.
    // New connections belong to the pool's own process, since they outlive this caller.
    const bound = callback && AsyncResource.bind(callback);
    return current.run(home ?? QUIET, () => backInOwnCode(() => connect.call(pool, bound)));
  });
}

/** @param {object} emitter */
function isPgPool(emitter) {
  return '_pulseQueue' in emitter && 'newClient' in emitter;
}

module.exports = { isPgPool, watchPgClient, watchPgPool };
