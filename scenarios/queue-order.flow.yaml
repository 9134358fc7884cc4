# Who goes first: lifo jumps the line, jobs without a priority come before those with one, the
# lowest number is the highest priority, and a delayed job waits its time.
flows:
  - name: batch
    queueName: batches
    children:
      - {name: delayed, queueName: work, opts: {delay: 700ms}}
      - {name: priority-9, queueName: work, opts: {priority: 9}}
      - {name: priority-1, queueName: work, opts: {priority: 1}}
      - {name: plain, queueName: work}
      - {name: lifo, queueName: work, opts: {lifo: true}}
workers:
  - {queueName: work}
  - {queueName: batches}
behaviors:
  - duration: 100ms
expect:
  order: [lifo, plain, priority-1, priority-9, delayed, batch]
