// Makes Math.random and random ids follow the run's seed.
const crypto = require('node:crypto');
const { now } = require('./clock.cjs');
const { patch } = require('./patching.cjs');

const BLOCK = Buffer.alloc(4096);

let fill = byteStream('');

/**
 * Returns a function that fills a buffer with the next bytes of a stream that the seed decides.
 * @param {string} seed
 */
function byteStream(seed) {
  const key = crypto.createHash('sha256').update(seed).digest();
  const cipher = crypto.createCipheriv('aes-256-ctr', key, Buffer.alloc(16));
  let block = Buffer.alloc(0);
  let used = 0;
  return (/** @type {Uint8Array} */ target) => {
    for (let i = 0; i < target.length; i++) {
      if (used === block.length) [block, used] = [cipher.update(BLOCK), 0];
      target[i] = block[used++];
    }
  };
}

/** @param {string} seed */
function reseed(seed) {
  fill = byteStream(seed);
}

/**
 * Lets a function that has an optional callback for its last argument call it, as Node's would.
 * @param {(...args: any[]) => unknown} compute
 */
function withOptionalCallback(compute) {
  return (/** @type {any[]} */ ...args) => {
    if (typeof args.at(-1) !== 'function') return compute(...args);
    process.nextTick(args.pop(), null, compute(...args));
  };
}

/**
 * @param {typeof globalThis} global
 * @param {string} seed
 */
function install(global, seed) {
  reseed(seed);
  const scratch = Buffer.alloc(16);

  function random() {
    fill(scratch);
    return (scratch.readUIntLE(0, 6) * 32 + (scratch[6] & 31)) / 2 ** 53;
  }

  /** @param {4 | 7} version Version 7 begins with the time. */
  function uuid(version) {
    fill(scratch);
    if (version === 7) scratch.writeUIntBE(now(), 0, 6);
    scratch[6] = (scratch[6] & 0x0f) | (version << 4);
    scratch[8] = (scratch[8] & 0x3f) | 0x80; // the standard variant
    return scratch.toString('hex').replace(/(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-');
  }

  /** @param {any} target A typed array or an ArrayBuffer. Offset and size count its elements. */
  function randomFill(target, offset = 0, size = Infinity) {
    const width = target.BYTES_PER_ELEMENT ?? 1;
    const bytes = new Uint8Array(target.buffer ?? target, target.byteOffset, target.byteLength);
    fill(bytes.subarray(offset * width, (offset + size) * width));
    return target;
  }

  /** @param {number[]} range */
  function randomInt(...range) {
    const [low, high] = range.length === 1 ? [0, range[0]] : range;
    if (!(low < high)) throw new RangeError(`"max" must be greater than ${low}, and is ${high}`);
    return low + Math.floor(random() * (high - low));
  }

  const randomUUID = () => uuid(4);
  const randomBytes = (/** @type {number} */ size) => randomFill(Buffer.alloc(size));
  patch(global.Math, 'random', () => random);
  patch(crypto, 'randomUUID', () => randomUUID);
  if ('randomUUIDv7' in crypto) patch(crypto, 'randomUUIDv7', () => () => uuid(7));
  patch(crypto, 'randomFillSync', () => randomFill);
  patch(crypto, 'randomFill', () => withOptionalCallback(randomFill));
  patch(crypto, 'randomBytes', () => withOptionalCallback(randomBytes));
  patch(crypto, 'randomInt', () => withOptionalCallback(randomInt));
  patch(crypto.webcrypto, 'randomUUID', () => randomUUID);
  patch(crypto.webcrypto, 'getRandomValues', () => randomFill);
}

module.exports = { install, reseed };
