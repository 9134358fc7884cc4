# Two ways to go on without a child. ignoreDependencyOnFailure keeps the failure for the parent
# to read; removeDependencyOnFailure forgets the child.
flows:
  - name: report
    queueName: reports
    children:
      - {name: sales, queueName: sources, opts: {jobId: sales}}
      - {name: refunds, queueName: sources, opts: {jobId: refunds, ignoreDependencyOnFailure: true}}
      - {name: weather, queueName: sources, opts: {jobId: weather, removeDependencyOnFailure: true}}
workers:
  - {queueName: sources}
  - {queueName: reports}
behaviors:
  - {match: {name: sales}, duration: 100ms, returns: 100}
  - {match: {queueName: sources}, duration: 100ms, fail: API down}
  - {match: {name: report}, calls: [getIgnoredChildrenFailures, getDependencies]}
expect:
  outcome: completed
  jobs: {report: completed, refunds: failed, weather: failed}
