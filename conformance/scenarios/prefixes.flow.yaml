description: One queue name under two prefixes is two queues.
flows:
  - name: p
    queueName: q
    prefix: "{shop}"
    opts: {jobId: p}
    children:
      - {name: a, queueName: q, opts: {jobId: a}}
      - {name: b, queueName: q, prefix: "eu:west", opts: {jobId: b, failParentOnFailure: true}}
workers:
  - {queueName: q}
  - {queueName: q, opts: {prefix: "{shop}"}}
  - {queueName: q, opts: {prefix: "eu:west"}}
behaviors: [{match: {name: a}, duration: 100, returns: 1}, {match: {name: b}, duration: 400, fail: "no"}]
actions: [{at: 250, job: p, call: getDependencies}]
