# Limits that are set on the queue hold across all of its workers: one job at a time, and three
# starts a second. The fourth job starts at 1s.
flows:
  - name: migration
    queueName: migrations
    children:
      - {name: table, queueName: tables, count: 4}
workers:
  - {queueName: tables, count: 2, opts: {concurrency: 5}}
  - {queueName: migrations}
behaviors:
  - {match: {name: table}, duration: 200ms}
actions:
  - {queue: tables, call: setGlobalConcurrency, args: [1]}
  - {queue: tables, call: setGlobalRateLimit, args: [3, 1s]}
  - {at: 300ms, queue: tables, call: getJobCounts, args: [active, waiting]}
expect:
  outcome: completed
  within: 1200ms
