description: Each mode of deduplication, on delayed and on active jobs.
flows:
  - {name: simple, queueName: a, count: 4, every: 200, opts: {jobId: simple, deduplication: {id: s}}}
  - name: debounced
    queueName: b
    count: 3
    every: 200
    opts: {jobId: debounced, delay: 300, deduplication: {id: d, ttl: 300, extend: true, replace: true}}
  - name: last
    queueName: c
    count: 3
    every: 150
    opts: {jobId: last, deduplication: {id: l, keepLastIfActive: true}}
workers: [{queueName: a}, {queueName: b}, {queueName: c}]
behaviors: [{duration: 500}]
actions:
  - {at: 300, queue: a, call: getDeduplicationJobId, args: [s]}
  - {at: 800, job: simple-4, call: removeDeduplicationKey}
  - {at: 900, queue: a, call: getDeduplicationJobId, args: [s]}
