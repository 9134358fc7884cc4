// What the main thread and the worker threads both need.
const jobKey = (prefix, queueName, id) => `${prefix ?? 'bull'}:${queueName}:${id}`;

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// A copy of a flow in which each job has the id that flowsim generated for it.
function withIds(flow, ids, parentKey) {
  const { name, queueName, prefix, data, opts = {}, children } = flow;
  const above = opts.parent ? `${opts.parent.queue}:${opts.parent.id}` : parentKey;
  const jobId = opts.jobId || ids[`${above ?? ''}\n${queueName}\n${name}`]?.shift();
  const below = children.map((child) => withIds(child, ids, jobKey(prefix, queueName, jobId)));
  return { name, queueName, prefix, data, opts: { ...opts, jobId }, children: below };
}

// A row of the result's `calls`.
async function recordCall(target, call, makeCall) {
  const time = Date.now();
  try {
    return { time, target, call, result: JSON.parse(JSON.stringify((await makeCall()) ?? null)) };
  } catch (error) {
    return { time, target, call, error: error.message };
  }
}

module.exports = { jobKey, recordCall, sleep, withIds };
