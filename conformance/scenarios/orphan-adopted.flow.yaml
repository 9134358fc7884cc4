description: A completed child whose parent is gone counts for a new parent with another id.
flows:
  - name: old
    queueName: top
    opts: {jobId: old, removeOnComplete: true}
    children: [{name: c, queueName: q, opts: {jobId: c}}]
  - {name: new, queueName: top, at: 400, children: [{name: c, queueName: q, opts: {jobId: c}}]}
workers: [{queueName: q}, {queueName: top}]
behaviors: [{calls: [getChildrenValues], duration: 50, returns: 1}]
