# With no failure policy, a failed child stays a pending dependency: its parent waits for ever.
flows:
  - name: report
    queueName: reports
    children:
      - {name: sales, queueName: sources}
      - {name: refunds, queueName: sources}
workers:
  - {queueName: sources}
  - {queueName: reports}
behaviors:
  - {match: {name: refunds}, duration: 200ms, fail: refunds API down}
expect:
  outcome: stuck
  jobs: {report: waiting-children, refunds: failed, sales: completed}
