# BullMQ drops an add without an error if its jobId exists, or if its deduplication id is held.
flows:
  - {name: first, queueName: mail, opts: {jobId: welcome}}
  - {name: same-id, queueName: mail, opts: {jobId: welcome}, at: 100ms}
  # Added at 0, 300 and 600 ms. The second falls within the first one's 450 ms.
  - name: digest
    queueName: mail
    count: 3
    every: 300ms
    opts: {jobId: digest, deduplication: {id: digest, ttl: 450ms}}
workers:
  - {queueName: mail}
expect:
  outcome: completed
  order: [welcome, digest-1, digest-3]
