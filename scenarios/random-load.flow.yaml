# Twenty flows arrive at random. Durations and failures are drawn from each job's own stream, so
# a seed always gives the same run. Try --seed 1.
seed: 7
flows:
  - name: order
    queueName: orders
    count: 20
    every: {distribution: exponential, mean: 5s}
    children:
      - {name: reserve, queueName: steps, count: 3, opts: {attempts: 10, backoff: 1s}}
      - {name: approve, queueName: steps, chain: 2}
workers:
  - {queueName: steps, count: 2, opts: {concurrency: 2}}
  - {queueName: orders}
behaviors:
  - match: {name: reserve}
    duration: {distribution: lognormal, mean: 2s, stddev: 1s}
    fail: warehouse busy
    failRate: 0.1
  - {match: {name: approve}, duration: {distribution: samples, values: [300ms, 450ms, 4s]}}
expect:
  outcome: completed
