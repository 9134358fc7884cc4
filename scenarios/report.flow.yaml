# A report that sums three sources. The parent waits in `waiting-children` until all of them
# have completed, and then reads their results, which are keyed by full job key.
flows:
  - name: aggregate-report
    queueName: report-parent
    opts: {jobId: report}
    children:
      - {name: load-sales, queueName: report-source, opts: {jobId: sales}}
      - {name: load-inventory, queueName: report-source, opts: {jobId: inventory}}
      - {name: load-refunds, queueName: report-source, opts: {jobId: refunds}}
workers:
  - {queueName: report-source, opts: {concurrency: 3}}
  - {queueName: report-parent}
behaviors:
  - {match: {name: load-sales}, duration: 200ms, returns: {count: 100}}
  - {match: {name: load-inventory}, duration: 600ms, returns: {count: 7}}
  - {match: {name: load-refunds}, duration: 400ms, returns: {count: 3}}
  # A behavior only plays a part. processors.py has a function that does the sum.
  - {match: {name: aggregate-report}, calls: [getChildrenValues], duration: 100ms, returns: 110}
actions:
  - {at: 300ms, job: report, call: getDependenciesCount}
expect:
  outcome: completed
  order: [sales, refunds, inventory, report]
  within: 700ms
  jobs:
    report: {returnValue: 110}
