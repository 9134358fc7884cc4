description: Three workers with different limits share a queue, with retries and random durations.
seed: 4
flows:
  - name: p
    queueName: q
    children: [{name: c, queueName: q, count: 7, opts: {attempts: 2, ignoreDependencyOnFailure: true}}]
workers:
  - {queueName: q, count: 2}
  - {queueName: q, opts: {concurrency: 2}}
behaviors:
  - {match: {name: c}, duration: {distribution: uniform, min: 100, max: 700}, failRate: 0.4}
  - {calls: [getDependenciesCount, getIgnoredChildrenFailures]}
