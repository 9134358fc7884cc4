// Makes Math.random and random ids follow the run's seed.
const crypto = require('node:crypto');

const BLOCK = Buffer.alloc(4096);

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

module.exports = { byteStream };
