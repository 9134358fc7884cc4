// Knows when MongoDB owes a reply. Each message has a number, and a reply names its request's.
const { framing } = require('./framing.cjs');

const HEADER = 16;
const [OP_QUERY, OP_MSG] = [2004, 2013];
const NEEDS_NO_REPLY = 1 << 1;
// The `exhaustAllowed` flag. A driver sets it on the request that monitors the server, which is
// answered only when something changes.
const IS_A_WATCH = 1 << 16;

class Mongodb {
  /** @type {Set<number>} */
  #owed = new Set();

  /** @param {Buffer} first The client's first bytes. */
  static recognises(first) {
    if (first.length < HEADER || first.readUInt32LE(8) !== 0) return false;
    return [OP_QUERY, OP_MSG].includes(first.readUInt32LE(12));
  }

  get isOwed() {
    return this.#owed.size > 0;
  }

  sent = framing(sizeOf, (head) => {
    const flags = head.readUInt32LE(12) === OP_MSG ? head.readUInt32LE(HEADER) : 0;
    if (!(flags & (NEEDS_NO_REPLY | IS_A_WATCH))) this.#owed.add(head.readUInt32LE(4));
  });

  /** @param {Buffer} bytes */
  received(bytes) {
    this.#read(bytes);
    return bytes;
  }

  #read = framing(sizeOf, (head) => this.#owed.delete(head.readUInt32LE(8)));
}

/** @param {Buffer} head */
function sizeOf(head) {
  return head.length < 4 ? undefined : head.readUInt32LE(0);
}

module.exports = { Mongodb };
