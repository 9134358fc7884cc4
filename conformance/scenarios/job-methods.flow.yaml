description: Data, progress, logs, retries of completed jobs and the getters.
flows:
  - name: p
    queueName: top
    opts: {keepLogs: 2}
    children:
      - {name: a, queueName: q, opts: {jobId: a}}
      - {name: b, queueName: q, opts: {jobId: b, delay: 1h, priority: 3}}
      - {name: c, queueName: idle, opts: {jobId: c, priority: 3}}
workers: [{queueName: q}]
behaviors: [{duration: 100, returns: {n: 1.5}}]
actions:
  - {at: 200, job: p, call: updateData, args: [{step: 2}]}
  - {at: 200, job: p, call: updateProgress, args: [50]}
  - {at: 200, job: p, call: log, args: [one]}
  - {at: 200, job: p, call: log, args: [two]}
  - {at: 200, job: p, call: log, args: [three]}
  - {at: 300, job: a, call: retry, args: [completed, {resetAttemptsMade: true}]}
  - {at: 350, job: p, call: getDependenciesCount, args: [{unprocessed: true}]}
  - {at: 500, job: a, call: promote}
  - {at: 500, job: a, call: changeDelay, args: [5]}
  - {at: 500, job: b, call: isDelayed}
  - {at: 500, job: c, call: isWaiting}
  - {at: 500, queue: idle, call: getCountsPerPriority, args: [[0, 3]]}
  - {at: 500, queue: q, call: count}
  - {at: 600, queue: q, call: promoteJobs}
  - {at: 800, queue: idle, call: remove, args: [c]}
  - {at: 900, job: p, call: removeChildDependency}
  - {at: 900, job: p, call: remove, args: [{removeChildren: false}]}
