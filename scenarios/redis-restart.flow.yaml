# Redis's host crashes at 2.5s and loses the last second, as it can with `appendfsync everysec`.
# `charge` completed in that second, so Redis has it as active again. It stalls, and runs twice.
# The order that was placed in that second is gone, though its add had been answered.
flows:
  - name: order
    queueName: orders
    children:
      - {name: charge, queueName: payments}
  - {name: late-order, queueName: orders, at: 2200ms}
workers:
  - {queueName: payments}
  - {queueName: orders}
behaviors:
  - {match: {name: charge}, duration: 2s}
  - {duration: 1s}
actions:
  - {at: 2500ms, call: restartRedis, args: [3s, 1s]}  # down for 3s, and loses 1s
expect:
  outcome: lost
  jobs:
    order: completed
    late-order: removed
