description: A job that comes due in an outage waits for the worker's read to time out afresh.
flows:
  - {name: a, queueName: q, opts: {delay: 500}}
  - {name: b, queueName: r, at: 300, opts: {delay: 1000}}
workers: [{queueName: q}, {queueName: r}]
actions: [{at: 150, call: outage, args: [500]}]
