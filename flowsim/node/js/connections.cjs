// What the arguments of net.connect and tls.connect mean, and how to tell a Redis client.
const net = require('node:net');
const { callStack } = require('./patching.cjs');

const REDIS_PORTS = [6379, 6380];
const REDIS_PACKAGE = /node_modules\/(ioredis[^/]*|iovalkey|redis|@redis\/client)\//;
const TOOL_PACKAGE = /node_modules\/tsx\//;
const REDIS_COMMAND = /^\*\d+\r\n/;

/**
 * @param {any[]} args
 * @returns {{ options: any, listener?: () => void, address: import('./virtual-socket.cjs').Address }}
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
  const address = path ? { host: path } : { host: host || 'localhost', port: Number(port) };
  return { options, listener, address };
}

/**
 * Says who is connecting, as far as that shows before the first write. A bundled Redis client
 * on another port than the usual ones does not show.
 * @param {{ port?: number }} address
 */
function caller({ port }) {
  const stack = callStack();
  if (REDIS_PACKAGE.test(stack) || REDIS_PORTS.includes(Number(port))) return 'redis';
  // tsx talks to its own launcher over a Unix socket.
  return port === undefined && TOOL_PACKAGE.test(stack) ? 'tool' : 'unknown';
}

/**
 * Keeps a Redis command from ever going out on a real socket.
 * @param {any} socket
 * @param {() => void} onCommand
 */
function blockRedisCommands(socket, onCommand) {
  const { write } = socket;
  let isFirst = true;
  socket.write = (/** @type {string | Buffer} */ chunk, /** @type {unknown[]} */ ...rest) => {
    if (isFirst && REDIS_COMMAND.test(String(chunk.slice(0, 16)))) {
      socket.destroy();
      onCommand();
      return false;
    }
    isFirst &&= chunk.length === 0;
    return write.call(socket, chunk, ...rest);
  };
}

module.exports = { parse, caller, blockRedisCommands };
