const { explore } = require('bullmq-flowsim');

const outside = {};
globalThis.outside = outside;

function search(bug, options) {
  process.env.BUG = bug;
  return explore({
    vary: ['crashes'],
    processes: { shop: startService },
    beforeRun: () => Object.assign(outside, { isOrdered: false, shipped: 0 }),
    async run(sim) {
      await fetch('http://localhost:3000', { method: 'POST' }).catch(() => {});
      await sim.settle();
      assert.equal(outside.shipped, Number(outside.isOrdered), 'shipped once');
    },
    ...options,
  });
}

test('fails: lost', () => search('lost'));

test('a find replays, and passes once it is mended', async () => {
  const { message } = await search('twice').catch((error) => error);
  assert.match(message, /await job.updateProgress/);
  const replay = JSON.parse(/replay: (.*),/.exec(message)[1]);
  await assert.rejects(search('twice', { replay }), /shipped once/);
  assert.equal((await search('', { replay })).runs, 1);
});

test('the mended service passes, and the file goes on', async () => {
  const own = queue();
  await own.add('before', {});
  const { exhaustive, runs } = await search('');
  assert.ok(exhaustive && runs > 5);
  assert.equal(await own.count(), 1);
});
