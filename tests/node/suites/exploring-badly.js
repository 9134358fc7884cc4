test('fails: assertion', () => search('assertion'));
test('fails: exit', () => search('exit'));
test('fails: option', () => search('', { maxRun: 1 }));
test('fails: client', () => search('', { run: () => fetch('http://localhost:3000') }));
test('fails: leak', () => {
  Object.assign(outside, { isOrdered: false, shipped: 0 });
  return search('twice', { beforeRun() {} });
});
test('fails: gone', () => {
  const when = { worker: 'shop', becomes: 'after-wait', code: 'await old();' };
  return search('', { replay: { actions: [{ when, worker: 'shop', call: 'restart' }] } });
});
test('fails: stuck', () => {
  const children = [{ name: 'child', queueName: 'q' }];
  const run = () => flows().add({ name: 'parent', queueName: 'q', children });
  return search('', { vary: ['failures'], run });
});
test('fails: worker', () => {
  work(async () => {});
  return search('');
});
test('fails: shutdown', () => {
  function shop() {
    const worker = new Worker('q', (job) => job.log('').then(() => outside.shipped++), { connection });
    process.on('SIGTERM', () => worker.close(true).then(() => process.exit(0)));
    process.once('SIGTERM', () => outside.shipped++);
  }
  async function run(sim) {
    await new Queue('q', { connection }).add('ship', {});
    await sim.settle();
    assert.equal(outside.shipped, 1);
  }
  return search('', { vary: ['shutdowns'], processes: { shop }, run });
});
test('no default fault harms the mended service', async () => {
  assert.ok((await search('', { vary: undefined })).exhaustive);
});
test('fails: after settling', () => {
  async function run(sim) {
    const own = new Queue('q', { connection });
    console.log('said in each run');
    await own.add('ship', {});
    await sim.settle();
    await own.count();
    assert.equal(outside.shipped, 1);
  }
  return search('twice', { run });
});
test('fails: start', () => search('', { processes: { shop: () => require('./missing.cjs') } }));
test('fails: sandbox', () => {
  const [fs, sandbox] = [require('node:fs'), `${__dirname}/sandbox.cjs`];
  fs.writeFileSync(sandbox, "module.exports = async () => require('fs').appendFileSync('log', 'x');");
  async function run(sim) {
    await new Queue('q', { connection }).add('ship', {});
    await sim.settle();
    assert.equal(fs.readFileSync('log', 'utf8'), 'x');
  }
  // BullMQ garbles the --inspect-publish-uid that a newer Node's `--test` puts in execArgv.
  const options = { connection, workerForkOptions: { execArgv: [] } };
  const processes = { shop: () => new Worker('q', sandbox, options) };
  return search('', { processes, beforeRun: () => fs.writeFileSync('log', ''), run });
});
test('with no faults allowed, only a few other orders are tried', async () => {
  assert.ok((await search('', { vary: undefined, maxFaults: 0 })).runs < 10);
});
test('fails: data-loss', () => search('lost', { vary: ['data-loss'] }));
