// A flow of three jobs for searches.py. It is a test under node:test, and otherwise an application.
const { uptime } = require('node:os'); // which stays on the real clock
const { FlowProducer, Worker } = require('bullmq');

const connection = { host: '127.0.0.1', port: Number(process.env.REDIS_PORT) };
const WARM_UP = 50;
const RUNS = 200;

function startWorker() {
  return new Worker('work', (job) => job.updateProgress(100), { connection }).on('error', () => {});
}

async function addFlow() {
  const job = (name) => ({ name, queueName: 'work', opts: { failParentOnFailure: true } });
  const flows = new FlowProducer({ connection });
  await flows.add({ ...job('order'), children: [job('charge'), job('reserve')] });
  await flows.close();
}

/** Returns the milliseconds that a run takes, in searches with these options. */
async function timeOfARun(options, fewestRuns) {
  const began = uptime();
  let runs = 0;
  const beforeRun = () => runs++;
  while (runs < fewestRuns) {
    await flowsim.explore({ processes: { startWorker }, beforeRun, run: addFlow, ...options });
  }
  return ((uptime() - began) * 1000) / runs;
}

if (globalThis.flowsim) {
  require('node:test')('the cost of a run', async () => {
    await timeOfARun({ vary: ['crashes'] }, WARM_UP);
    const times = [];
    for (const options of [{ replay: {} }, { vary: ['crashes'] }, {}]) {
      times.push(await timeOfARun(options, RUNS));
    }
    console.log(`milliseconds: ${JSON.stringify(times)}`);
  });
} else {
  startWorker();
  addFlow();
}
