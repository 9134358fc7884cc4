description: With slow round trips, a sibling finishes between two calls of the parent.
latency: 100
flows:
  - name: p
    queueName: top
    children:
      - {name: a, queueName: q, opts: {continueParentOnFailure: true}}
      - {name: b, queueName: r}
workers: [{queueName: q, opts: {skipStalledCheck: true}}, {queueName: r, opts: {skipStalledCheck: true}}, {queueName: top}]
behaviors:
  - {match: {name: a}, duration: 400, fail: broken}
  - {match: {name: b}, duration: 650}
  - {calls: [getDependenciesCount, getDependenciesCount]}
