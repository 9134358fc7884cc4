description: A worker adds a scheduler's next job in a round trip of its own, before it starts one.
latency: 7
workers: [{queueName: q, opts: {concurrency: 3}}, {queueName: r}]
behaviors: [{duration: 2370}]
actions:
  - {at: 536, queue: q, call: upsertJobScheduler, args: [a, {pattern: "* * * * * *", limit: 5}]}
  - {at: 736, queue: r, call: upsertJobScheduler, args: [b, {every: 1s, limit: 5}, {opts: {backoff: 5}}]}
