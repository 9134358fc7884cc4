# continueParentOnFailure wakes the parent at the first failure, so that it can undo the rest.
# Here no sibling has started, so removeUnprocessedChildren clears them all.
flows:
  - name: trip
    queueName: trips
    children:
      - {name: flight, queueName: bookings, opts: {continueParentOnFailure: true}}
      - {name: hotel, queueName: bookings, opts: {delay: 1s}}
workers:
  - {queueName: bookings}
  - {queueName: trips}
behaviors:
  - {match: {name: flight}, duration: 200ms, fail: sold out}
  - {match: {name: trip}, calls: [getFailedChildrenValues, removeUnprocessedChildren]}
expect:
  outcome: completed
  jobs: {trip: completed, hotel: removed}
