// Knows when PostgreSQL owes a reply, by the types of its messages. See "Message Flow" in its
// manual.
const { framing } = require('./framing.cjs');

const SPECIAL_REQUEST = 1234; // in place of the major version: a request for TLS, or to cancel
const CANCEL = 5678;
const SYNC = Buffer.from('S\0\0\0\x04', 'latin1');
const READY_SIZE = 6;
const READY = 'Z';
/** @type {Record<string, string>} For each message of the client, the types that end its reply. */
const LAST_REPLY = {
  Q: READY, // a simple query
  S: READY, // Sync
  F: READY, // a function call
  P: '1', // Parse
  B: '2', // Bind
  C: '3', // Close
  D: 'Tn', // Describe
  E: 'CIs', // Execute
};

class Postgres {
  isInTransaction = false;
  isListening = false;
  /** The replies that are owed, oldest first. Logging in ends with ReadyForQuery too. */
  #owed = [READY];
  #hasSentStartup = false;
  #awaitsAnswerOnTls = false;
  #isClientsTurn = false; // in COPY FROM STDIN
  #isStreaming = false; // in replication
  #isProbing = false;
  /** @type {Buffer | undefined} What has come since a probe, which is held until its reply. */
  #held;
  #probeEndsAt = -1;

  /** @param {Buffer} first The client's first bytes. */
  static recognises(first) {
    if (first.length < 8 || first.readUInt32BE(0) !== first.length) return false;
    return [3, SPECIAL_REQUEST].includes(first.readUInt16BE(4));
  }

  get isOwed() {
    return this.#isStreaming ? undefined : this.#owed.length > 0 && !this.#isClientsTurn;
  }

  sent = framing(
    (head) => (this.#hasSentStartup ? sizeOfTyped(head) : sizeAt(head, 0)),
    (message) => this.#noteSent(message),
  );

  /** @param {Buffer} bytes */
  received(bytes) {
    const wasProbing = this.#isProbing;
    this.#read(bytes);
    if (!wasProbing) return bytes;
    const all = Buffer.concat([this.#held ?? Buffer.alloc(0), bytes]);
    this.#held = this.#isProbing ? all : undefined;
    if (this.#isProbing) return all.subarray(0, 0);
    const end = all.length - bytes.length + this.#probeEndsAt;
    return Buffer.concat([all.subarray(0, end - READY_SIZE), all.subarray(end)]);
  }

  /**
   * Returns a Sync to send, if the connection is idle and listening. The server sends any
   * notifications before it answers, and `received` hides that answer from the client.
   */
  probe() {
    if (!this.isListening || this.isOwed !== false || this.isInTransaction) return undefined;
    this.#isProbing = true;
    return SYNC;
  }

  #read = framing(
    (head) => (this.#awaitsAnswerOnTls ? 1 : sizeOfTyped(head)),
    (message, _size, end) => this.#noteReceived(message, end),
  );

  /** @param {Buffer} message */
  #noteSent(message) {
    if (!this.#hasSentStartup) {
      this.#hasSentStartup = message.readUInt16BE(4) !== SPECIAL_REQUEST;
      this.#awaitsAnswerOnTls = !this.#hasSentStartup && message.readUInt16BE(6) !== CANCEL;
      return;
    }
    const type = String.fromCharCode(message[0]);
    if (type in LAST_REPLY) this.#owed.push(LAST_REPLY[type]);
    if (type === 'c' || type === 'f') this.#isClientsTurn = false;
  }

  /** @param {Buffer} message @param {number} end */
  #noteReceived(message, end) {
    const type = String.fromCharCode(message[0]);
    if (this.#awaitsAnswerOnTls) this.#awaitsAnswerOnTls = false;
    else if (type === 'G') this.#isClientsTurn = true;
    else if (type === 'W') this.#isStreaming = true;
    else if (type === 'E') {
      // After an error, the server skips everything up to the next Sync.
      while (this.#owed.length > 0 && this.#owed[0] !== READY) this.#owed.shift();
      this.#isClientsTurn = false;
    } else if (this.#owed[0]?.includes(type)) this.#owed.shift();

    if (type === 'A' || (type === 'C' && message.includes('LISTEN', 5))) this.isListening = true;
    if (type === READY && message.length === READY_SIZE) {
      this.isInTransaction = String.fromCharCode(message[5]) !== 'I';
      if (this.#isProbing) this.#probeEndsAt = end;
      this.#isProbing = false;
    }
  }
}

/** @param {Buffer} head @param {number} at */
function sizeAt(head, at) {
  return head.length < at + 4 ? undefined : at + head.readUInt32BE(at);
}

/** @param {Buffer} head */
function sizeOfTyped(head) {
  return sizeAt(head, 1);
}

module.exports = { Postgres };
