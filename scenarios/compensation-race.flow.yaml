# The same recipe while a sibling is active. Active children are spared, so the parent still has
# a pending dependency when it returns, and BullMQ fails it.
flows:
  - name: trip
    queueName: trips
    opts: {jobId: trip}
    children:
      - {name: flight, queueName: bookings, opts: {continueParentOnFailure: true}}
      - {name: hotel, queueName: bookings}
workers:
  - {queueName: bookings, opts: {concurrency: 2}}
  - {queueName: trips}
behaviors:
  - {match: {name: flight}, duration: 200ms, fail: sold out}
  - {match: {name: hotel}, duration: 600ms}
  - {match: {name: trip}, calls: [getFailedChildrenValues, removeUnprocessedChildren]}
expect:
  outcome: failed
  jobs:
    trip: {failedReason: Job trip has pending dependencies. moveToFinished}
    hotel: completed
