// Each test file starts with this, after a line that gives it `test` and the hooks of its runner.
const assert = require('node:assert');
const { FlowProducer, Queue, QueueEvents, Worker } = require('bullmq');
const { sim } = require('bullmq-flowsim');

const connection = { host: 'redis.invalid' };
const sleep = (time) => new Promise((resolve) => setTimeout(resolve, time));
let opened = [];

function closing(object) {
  opened.push(object.on('error', () => {}));
  return object;
}
const queue = (name = 'q') => closing(new Queue(name, { connection }));
const events = (name = 'q') => closing(new QueueEvents(name, { connection }));
const flows = () => closing(new FlowProducer({ connection }));
const work = (processor, name = 'q') => closing(new Worker(name, processor, { connection }));

afterEach(async () => {
  await Promise.all(opened.map((each) => each.close(true)));
  opened = [];
});
