description: The lock has the time left that its last renewal gave it, and another worker checks.
flows: [{name: a, queueName: q}]
workers:
  - {queueName: q, name: first, opts: {lockDuration: 600, stalledInterval: 400}}
  - {queueName: q, at: 200, opts: {lockDuration: 600, stalledInterval: 400}}
behaviors: [{duration: 1100}]
actions:
  - {at: 1000, workerOf: a, call: crash}
  - {at: 1300, job: a, call: remove}
