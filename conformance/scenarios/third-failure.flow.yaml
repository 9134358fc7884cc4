description: An action fires on the third failure among a parent's children.
flows:
  - name: p
    queueName: top
    children: [{name: c, queueName: q, count: 6, opts: {ignoreDependencyOnFailure: true}}]
workers: [{queueName: q}, {queueName: top}]
behaviors: [{match: {name: c}, duration: 150, fail: broken}]
actions:
  - {when: {parent: p, becomes: failed, nth: 3}, job: p, call: removeUnprocessedChildren}
