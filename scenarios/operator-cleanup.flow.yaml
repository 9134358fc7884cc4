# drain, clean and obliterate take children away. A parent in another queue then runs as if all
# were well; one in the same queue is deleted with its last child.
flows:
  - {name: drained, queueName: parents, children: [{name: a, queueName: unserved}]}
  - {name: cleaned, queueName: parents, children: [{name: b, queueName: failing}]}
  - {name: obliterated, queueName: parents, children: [{name: c, queueName: doomed}]}
  - {name: same-queue, queueName: unserved, children: [{name: d, queueName: unserved}]}
workers:
  - {queueName: parents}
  - {queueName: failing}
behaviors:
  - {match: {name: b}, fail: broken}
actions:
  - {at: 200ms, queue: unserved, call: drain}
  - {at: 400ms, queue: failing, call: clean, args: [0, 100, failed]}
  - {at: 600ms, queue: doomed, call: obliterate}
expect:
  order: [drained, cleaned, obliterated]
  jobs: {same-queue: removed}
