description: Refused with an active job, which leaves the queue paused; then forced.
flows: [{name: p, queueName: top, children: [{name: c, queueName: q, count: 3}]}]
workers: [{queueName: q}, {queueName: top}]
behaviors: [{duration: 600}]
actions:
  - {at: 150, queue: q, call: obliterate}
  - {at: 250, queue: q, call: isPaused}
  - {at: 400, queue: q, call: obliterate, args: [{force: true, count: 2}]}
  - {at: 900, queue: q, call: getJobCounts}
