// Decides what keeps the process alive, in place of libuv.
//
// An open socket, a child or a thread would keep Node from ever being idle. So flowsim sets its
// handle aside: libuv no longer counts it, but still delivers its events while the loop runs.
const { override } = require('../patching.cjs');

/** @type {Set<unknown>} The virtual things, and handles set aside, that are referenced. */
const keepingAlive = new Set();
const aside = new WeakSet();

/**
 * Sets a handle aside. Returns a function that gives it back to libuv.
 * @param {any} handle
 * @param {(isReferenced: boolean) => void} [onChange] Called on `ref` and `unref`.
 */
function setAside(handle, onChange = () => {}) {
  if (aside.has(handle)) return () => {};
  aside.add(handle);
  if (handle.hasRef?.() ?? true) keepingAlive.add(handle);
  handle.unref();
  override(handle, 'hasRef', () => keepingAlive.has(handle));
  for (const name of ['ref', 'unref']) {
    override(handle, name, () => {
      const isChange = keepingAlive.has(handle) !== (name === 'ref');
      keepingAlive[name === 'ref' ? 'add' : 'delete'](handle);
      if (isChange) onChange(name === 'ref');
    });
  }
  return (isStillOpen = false) => {
    for (const name of ['ref', 'unref', 'hasRef']) delete handle[name];
    aside.delete(handle);
    if (keepingAlive.delete(handle) && isStillOpen) handle.ref();
  };
}

/**
 * Returns the libuv handles of a socket, a child, a thread, a port or the process's IPC channel.
 * @param {any} owner
 * @returns {any[]}
 */
function handlesOf(owner) {
  const hidden = Object.getOwnPropertySymbols(owner).map((key) => {
    return /^k(Handle|ChannelHandle|Port|PublicPort)$/.test(key.description ?? '') && owner[key];
  });
  const streams = Array.isArray(owner.stdio) ? owner.stdio : [];
  const all = [owner._handle, ...hidden, ...streams.map((/** @type {any} */ s) => s?._handle)];
  return [...new Set(all)].filter((handle) => typeof handle?.unref === 'function');
}

/** Returns the objects whose handles libuv counts now. @returns {any[]} */
function referencedObjects() {
  return /** @type {any} */ (process)
    ._getActiveHandles()
    .filter((/** @type {any} */ owner) => !owner._isStdio);
}

module.exports = { keepingAlive, setAside, handlesOf, referencedObjects };
