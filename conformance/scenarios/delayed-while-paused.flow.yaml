description: A paused queue's delayed job is promoted at the next poll.
flows: [{name: a, queueName: q, opts: {delay: 300}, at: 100}]
workers: [{queueName: q, opts: {drainDelay: 0.6}}]
actions:
  - {queue: q, call: pause}
  - {at: 500, job: a, call: getState}
  - {at: 900, queue: q, call: resume}
