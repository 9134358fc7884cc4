# Each job fails twice and then succeeds. They wait 100+100, 150+300 and 500+200 ms; with jitter,
# between half and all of 400+400. A custom strategy is a list here, and a function in Python.
flows:
  - name: sync
    queueName: syncs
    # Defaults for every job of a queue in this flow.
    queuesOptions: {calls: {defaultJobOptions: {attempts: 3}}}
    children:
      - {name: fixed, queueName: calls, opts: {backoff: 100ms}}
      - {name: exponential, queueName: calls, opts: {backoff: {type: exponential, delay: 150ms}}}
      - {name: custom, queueName: calls, opts: {backoff: {type: mine}}}
      - {name: jittered, queueName: calls, opts: {backoff: {type: fixed, delay: 400ms, jitter: 0.5}}}
      - {name: hopeless, queueName: calls, opts: {ignoreDependencyOnFailure: true}}
workers:
  - {queueName: calls, opts: {settings: {backoffStrategy: [500ms, 200ms]}}}
  - {queueName: syncs}
behaviors:
  - {match: {name: hopeless}, fail: no such account, unrecoverable: true}
  - {match: {queueName: calls}, fail: timed out, failAttempts: 2}
expect:
  outcome: completed
  order: [fixed, exponential, custom, sync]
  within: 800ms
  jobs:
    jittered: {attemptsMade: 3}
    hopeless: {attemptsMade: 1}
