# A blocked event loop renews no lock. Another worker runs the job a second time, and the first
# worker's late finish is refused.
flows:
  - {name: charge-card, queueName: payments}
workers:
  - {queueName: payments, name: busy, opts: {lockDuration: 400ms, stalledInterval: 300ms}}
  - {queueName: payments, at: 150ms, opts: {lockDuration: 400ms, stalledInterval: 300ms}}
behaviors:
  - duration: 200ms
actions:
  - {at: 50ms, worker: busy, call: freeze, args: [1200ms]}
expect:
  outcome: completed
  jobs:
    charge-card: {attemptsMade: 1}
