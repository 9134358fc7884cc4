description: maxStartedAttempts counts parked starts too.
flows: [{name: p, queueName: top, opts: {attempts: 5}}]
workers: [{queueName: top, opts: {maxStartedAttempts: 1}}, {queueName: q}]
behaviors: [{match: {name: p}, addChildren: [{name: c, queueName: q}]}, {duration: 100}]
