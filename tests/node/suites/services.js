const { spawn } = require('node:child_process');
const { once } = require('node:events');
const { Client } = require('pg');

const SERVER = `
  const server = require('node:http').createServer((_, reply) => reply.end('hello'));
  setTimeout(() => server.listen(0, '127.0.0.1', () => console.log(server.address().port)), 200);`;
const starts = {
  directly: () => spawn(process.execPath, ['-e', SERVER]),
  'through a shell': () => spawn('/bin/sh', ['-c', 'exec "$0" -e "$1"', process.execPath, SERVER]),
};

for (const [how, start] of Object.entries(starts)) {
  test(`a test starts a server ${how}, and waits for its output`, async () => {
    const server = start();
    const timeout = sleep(30000).then(() => ['timed out']);
    const [port] = await Promise.race([once(server.stdout, 'data'), timeout]);
    assert.strictEqual(await (await fetch(`http://127.0.0.1:${Number(port)}`)).text(), 'hello');
    server.kill();
    await once(server, 'close');
  });
}

test('a crash rolls back a transaction, on a port that is allowed at run time', async () => {
  const port = Number(process.env.PG_PORT);
  await sim.allow(`127.0.0.1:${port}`);
  async function connect() {
    const client = new Client({ host: '127.0.0.1', port, user: 'postgres' }).on('error', () => {});
    await client.connect();
    return client;
  }
  const [own, table] = [await connect(), `charges_${process.pid}`];
  await own.query(`CREATE TABLE ${table} (id int PRIMARY KEY, attempt int)`);
  async function charge(job) {
    const client = await connect();
    await client.query(`BEGIN; INSERT INTO ${table} VALUES (1, ${job.attemptsStarted})`);
    await sleep(10000);
    await client.query('COMMIT');
    await client.end();
  }
  const first = work(charge);
  await queue().add('charge', {});
  await sim.advance('5s');
  await sim.crash(first);
  work(charge);
  await sim.settle();
  assert.strictEqual((await own.query(`SELECT attempt FROM ${table}`)).rows[0].attempt, 2);
  await own.end();
});

// Newer versions of node:test pass on all of Node's flags, with which BullMQ's sandboxes fail.
process.execArgv = process.execArgv.filter((flag) => /^--import$|flowsim/.test(flag));

for (const useWorkerThreads of [false, true]) {
  test(`a sandboxed processor shares the clock, in a ${useWorkerThreads ? 'thread' : 'process'}`, async () => {
    const file = `${__dirname}/sleeps.cjs`;
    const code = 'module.exports = () => new Promise((wake) => setTimeout(wake, 86400000, 7));';
    require('node:fs').writeFileSync(file, code);
    closing(new Worker('sandbox', file, { connection, useWorkerThreads }));
    const jobs = queue('sandbox');
    const { id } = await jobs.add('sleep', {});
    await sim.settle();
    assert.strictEqual((await jobs.getJob(id)).returnvalue, 7);
  });
}
