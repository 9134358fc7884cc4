description: Without renewal a long job stalls until it fails; a slow renewal misses too.
flows:
  - {name: a, queueName: never}
  - {name: b, queueName: slow}
workers:
  - {queueName: never, opts: {concurrency: 3, skipLockRenewal: true, lockDuration: 150, stalledInterval: 250}}
  - {queueName: slow, opts: {lockRenewTime: 900, lockDuration: 150, stalledInterval: 250, maxStalledCount: 0}}
behaviors: [{duration: 1200}]
