description: A worker that was paused while idle blocks for the longest time, not for drainDelay.
until: 2500
flows: [{name: a, queueName: q, opts: {delay: 400}}]
workers: [{queueName: q, name: w, opts: {drainDelay: 0.5}}]
actions:
  - {at: 200, worker: w, call: pause}
  - {at: 600, worker: w, call: resume}
