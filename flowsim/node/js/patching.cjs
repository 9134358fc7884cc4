// Replaces properties of Node's own objects, and can put them all back.

/** @type {(() => void)[]} */
const undoings = [];

/**
 * Replaces `owner[name]` with what `replace` makes of its present value.
 * @param {any} owner
 * @param {string} name
 * @param {(original: any) => unknown} replace
 */
function patch(owner, name, replace) {
  const before = Object.getOwnPropertyDescriptor(owner, name);
  const value = replace(owner[name]);
  const enumerable = before?.enumerable ?? false;
  Object.defineProperty(owner, name, { value, enumerable, writable: true, configurable: true });
  undoings.push(() => (before ? Object.defineProperty(owner, name, before) : delete owner[name]));
}

/**
 * Makes each read of `owner[name]` give what `replace` makes of the value that it had before.
 * @param {any} owner
 * @param {string} name
 * @param {(original: any, self: any) => unknown} replace
 */
function patchGetter(owner, name, replace) {
  const before = Object.getOwnPropertyDescriptor(owner, name);
  Object.defineProperty(owner, name, {
    configurable: true,
    get() {
      return replace(before?.get ? before.get.call(this) : before?.value, this);
    },
    set(value) {
      override(this, name, value);
    },
  });
  undoings.push(() => (before ? Object.defineProperty(owner, name, before) : delete owner[name]));
}

/** @param {() => void} undo */
function onRestore(undo) {
  undoings.push(undo);
}

function restoreAll() {
  for (const undo of undoings.splice(0).reverse()) undo();
}

/**
 * Gives one object a member of its own, which does not show among its keys.
 * @param {object} object @param {string} name @param {unknown} value
 */
function override(object, name, value) {
  Object.defineProperty(object, name, { value, writable: true, configurable: true });
}

/**
 * Calls `before` ahead of each call of a method of one object.
 * @param {any} object
 * @param {string} name
 * @param {(...args: any[]) => void} before
 */
function observe(object, name, before) {
  const prototype = Object.getPrototypeOf(object);
  override(object, name, (/** @type {unknown[]} */ ...args) => {
    before(...args);
    return prototype[name].apply(object, args);
  });
}

/**
 * Calls `after` with each value that is given to a property of one object.
 * @param {any} object
 * @param {string} name
 * @param {(value: any) => void} after
 */
function observeProperty(object, name, after) {
  let value = object[name];
  Object.defineProperty(object, name, {
    configurable: true,
    enumerable: name in object,
    get: () => value,
    set(newValue) {
      value = newValue;
      after(value);
    },
  });
}

module.exports = { patch, patchGetter, onRestore, restoreAll, override, observe, observeProperty };
