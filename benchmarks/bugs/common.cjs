// What the Node programs share. A short sleep stands for a call to another service.
const { FlowProducer, Worker } = require('bullmq');

const connection = { host: 'redis.invalid' };
const CRITICAL = { attempts: 3, failParentOnFailure: true };

const call = () => new Promise((resolve) => setTimeout(resolve, 50));
const work = (queue, processor = async () => {}) => new Worker(queue, processor, { connection });
const add = (flow) => new FlowProducer({ connection }).add(flow);

function job(name, queueName, opts = {}, children = undefined) {
  return { name, queueName, data: {}, opts: { jobId: name, ...opts }, children };
}

/** Runs the program that the command line names, as in `node FILE double_charge mended`. */
function runOne(programs) {
  const [name, version] = process.argv.slice(2);
  programs[name](version === 'mended');
}

module.exports = { CRITICAL, add, call, connection, job, runOne, work };
