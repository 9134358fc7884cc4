# A parent goes on without a child that is removed, or that is detached and left to run alone.
flows:
  - name: digest
    queueName: digests
    children:
      - {name: slow-feed, queueName: feeds}
      - {name: dead-feed, queueName: feeds}
workers:
  - {queueName: feeds}
  - {queueName: digests}
behaviors:
  - {match: {name: slow-feed}, duration: 800ms}
actions:
  - {at: 200ms, job: dead-feed, call: remove}
  - {at: 400ms, job: slow-feed, call: removeChildDependency}
expect:
  outcome: completed
  order: [digest, slow-feed]
  jobs: {dead-feed: removed}
