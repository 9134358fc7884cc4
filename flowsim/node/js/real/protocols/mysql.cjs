// Knows when MySQL or MariaDB owes a reply. A packet has a length, a sequence number and a payload.
const { framing } = require('./framing.cjs');

const HEADER = 4;
const LONGEST = HEADER + 0xffffff; // a packet of this size is continued in the next
const VERSION = 10;
// The first byte of a reply.
const [OK, SEND_FILE, EOF, ERROR] = [0x00, 0xfb, 0xfe, 0xff];
// The first byte of a command.
const [QUERY, CHANGE_USER, PREPARE, EXECUTE] = [0x03, 0x11, 0x16, 0x17];
const UNANSWERED = [0x18, 0x19]; // long data, and closing a statement
const ANSWERED_IN_ONE_PACKET = [0x01, 0x02, 0x0e, 0x1a, 0x1b, 0x1f]; // such as ping and reset
// The client's capabilities, and the server's status.
const [COMPRESSES, OMITS_EOF] = [(1 << 5) | (1 << 26), 1 << 24];
const [IN_TRANSACTION, MORE_RESULTS] = [1, 8];

/** @typedef {{ payload: Buffer, size: number }} Packet */
/** @typedef {Generator<void, void, Packet>} Reply It is given packets until it returns. */

class Mysql {
  isInTransaction = false;
  /** @type {Reply[]} The replies that are owed, oldest first. */
  #owed = [];
  /** @type {number | undefined} */
  #capabilities;
  #isLost = false;

  /** @param {Buffer} first The server's first bytes. */
  static recognises(first) {
    return first.length > HEADER && first[3] === 0 && first[HEADER] === VERSION;
  }

  constructor() {
    this.#expect(this.#login());
  }

  get isOwed() {
    return this.#isLost ? undefined : this.#owed.length > 0;
  }

  sent = packets(({ payload }, sequence) => {
    if (this.#capabilities === undefined) {
      this.#capabilities = payload.readUInt32LE(0);
      this.#isLost = (this.#capabilities & COMPRESSES) !== 0;
    } else if (sequence === 0) this.#noteCommand(payload[0]);
  });

  /** @param {Buffer} bytes */
  received(bytes) {
    if (!this.#isLost) this.#read(bytes);
    return bytes;
  }

  #read = packets((packet) => {
    if (this.#owed[0]?.next(packet).done) this.#owed.shift();
  });

  /** @param {number} command */
  #noteCommand(command) {
    if (command === QUERY || command === EXECUTE) this.#expect(this.#results());
    else if (command === PREPARE) this.#expect(this.#statement());
    else if (command === CHANGE_USER) this.#expect(this.#login());
    else if (ANSWERED_IN_ONE_PACKET.includes(command)) this.#expect(skip(1));
    else if (!UNANSWERED.includes(command)) this.#isLost = true;
  }

  /** @param {Reply} reply */
  #expect(reply) {
    reply.next();
    this.#owed.push(reply);
  }

  /** @returns {Reply} */
  *#login() {
    while (![OK, ERROR].includes((yield).payload[0]));
  }

  /** @returns {Reply} */
  *#statement() {
    const { payload } = yield;
    if (payload[0] === ERROR) return;
    yield* this.#definitions(payload.readUInt16LE(7)); // of its parameters
    yield* this.#definitions(payload.readUInt16LE(5)); // of its columns
  }

  /** @returns {Reply} */
  *#results() {
    for (let status = MORE_RESULTS; status & MORE_RESULTS; ) {
      let packet = yield;
      if (packet.payload[0] === SEND_FILE) packet = yield;
      if (packet.payload[0] !== OK && packet.payload[0] !== ERROR) {
        const { payload } = packet;
        yield* this.#definitions(payload[0] < SEND_FILE ? payload[0] : payload.readUInt16LE(1));
        do packet = yield;
        while (
          packet.payload[0] !== ERROR &&
          (packet.payload[0] !== EOF || packet.size >= LONGEST)
        );
      }
      if (packet.payload[0] === ERROR) return;
      status = this.#statusIn(packet.payload);
      this.isInTransaction = (status & IN_TRANSACTION) !== 0;
    }
  }

  /** @param {number} count @returns {Reply} */
  *#definitions(count) {
    if (count > 0) yield* skip(this.#omitsEof() ? count : count + 1);
  }

  /** @param {Buffer} payload An OK or EOF packet's. */
  #statusIn(payload) {
    if (payload[0] === EOF && !this.#omitsEof()) return payload.readUInt16LE(3);
    const afterNumber = (/** @type {number} */ at) => {
      return at + ({ 252: 3, 253: 4, 254: 9 }[payload[at]] ?? 1);
    };
    return payload.readUInt16LE(afterNumber(afterNumber(1)));
  }

  #omitsEof() {
    return ((this.#capabilities ?? 0) & OMITS_EOF) !== 0;
  }
}

/** @param {number} count @returns {Reply} */
function* skip(count) {
  for (let left = count; left > 0; left--) yield;
}

/**
 * Returns a function to call with each piece of the stream.
 * @param {(packet: Packet, sequence: number) => void} onPacket Not called for continuations.
 */
function packets(onPacket) {
  let isContinued = false;
  return framing(
    (head) => (head.length < HEADER ? undefined : HEADER + head.readUIntLE(0, 3)),
    (head, size) => {
      if (!isContinued) onPacket({ payload: head.subarray(HEADER), size }, head[3]);
      isContinued = size === LONGEST;
    },
  );
}

module.exports = { Mysql };
