# Redis is unreachable for 700 ms. Clients retry each second, so work goes on at 1.1s. The lock
# outlasts the outage, so nothing runs twice.
flows:
  - name: backup
    queueName: backups
    children:
      - {name: dump, queueName: dumps, count: 2}
workers:
  - {queueName: dumps}
  - {queueName: backups}
behaviors:
  - {match: {name: dump}, duration: 200ms}
actions:
  - {at: 100ms, call: outage, args: [700ms]}
expect:
  outcome: completed
  within: 1300ms
