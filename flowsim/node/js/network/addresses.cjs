// Reads the arguments of net.connect and tls.connect.
const net = require('node:net');

/** @typedef {{ host: string, port: number | null }} Address A Unix socket has a path for a host. */

/**
 * @param {any[]} args
 * @returns {{ options: any, listener?: () => void, address: Address }}
 */
function parse(args) {
  // net.connect passes on an array of arguments that it has parsed already.
  const [first, listener] = Array.isArray(args[0])
    ? args[0]
    : Reflect.get(net, '_normalizeArgs')(args);
  const options = Object.assign(
    {},
    first,
    ...args.slice(1).filter((arg) => typeof arg === 'object'),
  );
  const { path, host, port } = options;
  const address = { host: path || host || 'localhost', port: path ? null : Number(port) };
  return { options, listener, address };
}

/** @param {Address} address */
function written({ host, port }) {
  return port === null ? host : `${host}:${port}`;
}

module.exports = { parse, written };
