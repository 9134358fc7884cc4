const { fork } = require('node:child_process');
const { once } = require('node:events');

function startEcho() {
  const script = `${__dirname}/echo.cjs`;
  const source = "process.on('message', () => process.send(Math.random()));";
  require('node:fs').writeFileSync(script, source);
  return fork(script, { execArgv: [] });
}

async function askForDraw(child) {
  child.send('draw');
  return (await once(child, 'message'))[0];
}

// Node itself disconnects a child of an earlier run, at whatever moment it sees its pipe close.
test("a child of one run is never taken for another's, and draws the same numbers", async () => {
  const [children, draws] = [[], []];
  async function run() {
    children.push(startEcho());
    for (const earlier of children.slice(0, -1)) earlier.kill();
    draws.push(await askForDraw(children.at(-1)));
  }
  await search('', { run, replay: {} });
  await search('', { run, replay: {} });
  assert.equal(draws.length, 2);
  assert.equal(draws[0], draws[1]);
});

test("the test's own child still answers after a search that had children", async (t) => {
  const own = startEcho();
  t.after(() => process.kill(own.pid));
  await askForDraw(own);
  await search('', { run: () => askForDraw(startEcho()), replay: {} });
  assert.equal(typeof (await askForDraw(own)), 'number');
});
