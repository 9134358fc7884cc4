# A replica is promoted at 1s, and clients stay on the old primary for 5s. No write is lost, but the
# old primary is now read-only. `invoice` cannot be finished, so it stalls and runs twice, and the
# add of `reminder` is turned down. The add of `receipt` comes after clients have reconnected.
flows:
  - {name: invoice, queueName: mail}
  - {name: reminder, queueName: mail, at: 3s}
  - {name: receipt, queueName: mail, at: 10s}
workers:
  - {queueName: mail}
behaviors:
  - {duration: 2s}
actions:
  - {at: 1s, call: failover, args: [5s]}
expect:
  outcome: completed
  jobs:
    invoice: completed
    receipt: completed
