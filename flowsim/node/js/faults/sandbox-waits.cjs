// Follows an attempt into BullMQ's sandbox, where its processor runs in a child process or thread.
const { withParent } = require('../children.cjs');
const { ask, on } = require('../turns.cjs');
const { Attempt, running } = require('./waiter.cjs');
const { current } = require('./life.cjs');

// BullMQ's numbers for its messages, which are the same in versions 4 to 6.
const START = 1;
const ENDINGS = [0, 1, 2];
const LOG = 5;

/** @type {Map<string, Attempt>} In the parent, the latest attempt of each job. */
const attempts = new Map();

/** @param {Attempt} attempt @param {import('../messages').JobKey} job */
function follow(attempt, job) {
  attempts.set(JSON.stringify(job), attempt);
}

function install() {
  on('LetGo', ({ job }) => attempts.get(JSON.stringify(job))?.letGo());

  withParent.receiving = (message, deliver) => {
    const job = message?.cmd === START ? message.job : undefined;
    const number = job?.queueName
      ? ask('WatchAttempt', {
          job: { prefix: job.prefix ?? 'bull', queue: job.queueName, id: job.id },
        })
      : null;
    if (number === null) deliver();
    // Python tells the parent when its worker is to let go of the job.
    else current.run(new Attempt(number, () => {}), deliver);
  };
  withParent.sending = (message) => {
    const attempt = running();
    if (!(attempt instanceof Attempt) || typeof message?.cmd !== 'number' || message.cmd === LOG)
      return;
    if (ENDINGS.includes(message.cmd)) attempt.isOver = true;
    else ask('BlindSpot', { what: 'the calls that a sandboxed processor makes on its job' });
  };
}

module.exports = { install, follow };
