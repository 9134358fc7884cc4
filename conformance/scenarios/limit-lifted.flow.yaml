description: Workers learn only from a poll that a limit is gone.
flows:
  - {name: a, queueName: maxed, count: 3}
  - {name: b, queueName: limited, count: 3}
workers:
  - {queueName: maxed, opts: {concurrency: 3, drainDelay: 0.6}}
  - {queueName: limited, opts: {limiter: {max: 1, duration: 1h}, maximumRateLimitDelay: 500}}
behaviors: [{match: {name: a}, duration: 1000}]
actions:
  - {queue: maxed, call: setGlobalConcurrency, args: [1]}
  - {at: 100, queue: maxed, call: isMaxed}
  - {at: 200, queue: maxed, call: removeGlobalConcurrency}
  - {at: 200, queue: limited, call: removeRateLimitKey}
  - {at: 700, queue: limited, call: removeRateLimitKey}
