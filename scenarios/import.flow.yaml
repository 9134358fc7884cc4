# A scenario to sweep: imports arrive every ten seconds or so, and each fans out over shards.
#   flowsim sweep scenarios/import.flow.yaml --vary workers@shards=2,4,8 --vary width=10,40
#   flowsim fewest-workers scenarios/import.flow.yaml --queue shards --deadline 8s
flows:
  - name: import
    queueName: imports
    count: 5
    every: {distribution: exponential, mean: 10s}
    children:
      - {name: shard, queueName: shards, count: 20, opts: {attempts: 3, backoff: 1s, failParentOnFailure: true}}
workers:
  - {queueName: imports}
  - {queueName: shards, count: 4, opts: {concurrency: 2}}
behaviors:
  - {match: {name: shard}, duration: {distribution: lognormal, mean: 1s, stddev: 500ms}, failRate: 0.05}
  - {match: {name: import}, duration: 500ms}
expect:
  outcome: [completed, failed]
