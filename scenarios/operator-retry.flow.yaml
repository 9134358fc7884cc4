# An operator frees a hanging parent by retrying its failed children, one or all.
flows:
  - name: import
    queueName: imports
    children:
      - {name: file, queueName: files, count: 3, opts: {jobId: file}}
workers:
  - {queueName: files}
  - {queueName: imports}
behaviors:
  - {match: {name: file}, duration: 100ms, fail: disk full, failAttempts: 1}
actions:
  - {at: 500ms, job: file-2, call: retry}
  - {at: 700ms, queue: files, call: getJobCounts}
  - {at: 800ms, queue: files, call: retryJobs}
expect:
  outcome: completed
  order: [file-2, file-1, file-3, import]
