description: A parent that was refused one child is not released by another that is done already.
flows:
  - {name: owner, queueName: top, children: [{name: x, queueName: q, opts: {jobId: x}}]}
  - {name: done, queueName: q, opts: {jobId: done}}
  - name: second
    queueName: top
    at: 300
    children:
      - {name: done, queueName: q, opts: {jobId: done}}
      - {name: x, queueName: q, opts: {jobId: x}}
workers: [{queueName: q}, {queueName: top}]
