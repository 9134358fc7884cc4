description: Old jobs go only when another job finishes.
flows:
  - {name: ok, queueName: q, count: 4, every: 400}
  - {name: bad, queueName: r, count: 3, every: 400, opts: {removeOnFail: {age: 0.6, count: 5}}}
workers: [{queueName: q, opts: {removeOnComplete: {age: 1}}}, {queueName: r}]
behaviors: [{match: {name: bad}, fail: broken}]
actions: [{at: 1000, queue: q, call: getCompletedCount}]
