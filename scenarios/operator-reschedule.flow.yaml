# While the queue is paused, an operator changes when its jobs will run and in what order.
flows:
  - name: release
    queueName: releases
    children:
      - {name: docs, queueName: steps, opts: {delay: 1d}}
      - {name: announce, queueName: steps, opts: {delay: 7d}}
      - {name: build, queueName: steps, opts: {priority: 2}}
      - {name: test, queueName: steps, opts: {priority: 5}}
workers:
  - {queueName: steps}
  - {queueName: releases}
behaviors:
  - duration: 100ms
actions:
  - {queue: steps, call: pause}
  - {at: 100ms, job: docs, call: promote}
  - {at: 100ms, job: announce, call: changeDelay, args: [700ms]}
  - {at: 100ms, job: test, call: changePriority, args: [{priority: 1}]}
  - {at: 300ms, queue: steps, call: resume}
expect:
  order: [docs, test, build, announce, release]
  within: 1s
