// Gives an ES module a new URL at each restart, so that it loads again. Before Node 22.15 this file
// is also a hook in Node's loader thread.

/** @type {Int32Array} */
let life;

/** @param {{ url: string }} resolved @param {number} number 0 outside a search. */
function withLife(resolved, number) {
  const { url } = resolved;
  if (!number || !url.startsWith('file:') || url.includes('/node_modules/')) return resolved;
  const address = new URL(url);
  address.searchParams.set('life', String(number));
  return { ...resolved, url: address.href };
}

/** @param {Int32Array} shared */
function initialize(shared) {
  life = shared;
}

/** @param {string} name @param {object} context @param {Function} next */
async function resolve(name, context, next) {
  return withLife(await next(name, context), Atomics.load(life, 0));
}

module.exports = { initialize, resolve, withLife };
