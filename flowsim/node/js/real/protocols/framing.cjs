// Splits a stream of bytes into messages that begin with their own length.

/**
 * Follows one connection's conversation, to know when the server owes a reply.
 * @typedef {object} Protocol
 * @property {(bytes: Buffer) => void} sent
 * @property {(bytes: Buffer) => Buffer} received Returns the bytes that the client is to see.
 * @property {boolean | undefined} isOwed Undefined once the conversation cannot be followed.
 * @property {boolean} [isInTransaction]
 * @property {boolean} [isListening]
 * @property {() => Buffer | undefined} [probe] A message whose reply comes after any notification.
 */

// Only the start of a message is ever needed, and a row may be huge.
const KEPT = 256;

/**
 * Returns a function to call with each piece of the stream.
 * @param {(head: Buffer) => number | undefined} sizeOf The size of a whole message, from its first
 *   bytes, or undefined if there are too few.
 * @param {(head: Buffer, size: number, end: number) => void} onMessage `end` is its place in the
 *   piece.
 */
function framing(sizeOf, onMessage) {
  /** @type {Buffer} */
  let head = Buffer.alloc(0);
  let seen = 0;
  return (/** @type {Buffer} */ piece) => {
    for (let at = 0; at < piece.length; ) {
      const more = piece.subarray(at, at + KEPT - head.length);
      head = head.length > 0 ? Buffer.concat([head, more]) : more;
      const size = sizeOf(head);
      if (size === undefined || size - seen > piece.length - at) {
        seen += piece.length - at;
        head = Buffer.from(head); // the client may use its buffer again
        return;
      }
      at += Math.max(size - seen, 1);
      const message = head.subarray(0, size);
      [head, seen] = [head.subarray(0, 0), 0];
      onMessage(message, size, at);
    }
  };
}

module.exports = { framing };
