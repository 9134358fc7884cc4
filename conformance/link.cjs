// A loopback proxy in front of Redis, which can delay traffic or be cut.
const net = require('node:net');

async function openLink(redis, roundTrip) {
  const sockets = new Set();
  const forward = (from, to) => {
    sockets.add(from.setNoDelay(true));
    from.on('data', (data) =>
      roundTrip ? setTimeout(() => to.write(data), roundTrip / 2) : to.write(data),
    );
    from.on('error', () => {}).on('close', () => to.destroy());
  };
  const server = net.createServer((client) => {
    const upstream = net.connect(redis.port, redis.host);
    forward(client, upstream);
    forward(upstream, client);
  });
  await new Promise((resolve) => server.listen(0, '127.0.0.1', resolve));
  const { port } = server.address();
  let repair;
  return {
    connection: { ...redis, port },
    cut(milliseconds) {
      server.close();
      sockets.forEach((socket) => socket.destroy());
      clearTimeout(repair);
      repair = setTimeout(() => server.listen(port, '127.0.0.1'), milliseconds);
    },
  };
}

module.exports = { openLink };
