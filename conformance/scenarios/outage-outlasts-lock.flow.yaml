description: The finish that waited out the outage is refused, and the job runs again.
flows: [{name: a, queueName: q}, {name: b, queueName: q, at: 400}]
workers: [{queueName: q, opts: {lockDuration: 500, stalledInterval: 400}}]
behaviors: [{duration: 250}]
actions: [{at: 100, call: outage, args: [600]}]
