description: A global limit's duration counts, not that of the worker's own limiter.
flows: [{name: p, queueName: top, children: [{name: c, queueName: q, count: 5}]}]
workers: [{queueName: q, opts: {limiter: {max: 4, duration: 100}}}, {queueName: top}]
behaviors: [{duration: 20}]
actions:
  - {queue: q, call: setGlobalRateLimit, args: [2, 500]}
  - {at: 200, queue: q, call: getGlobalRateLimit}
