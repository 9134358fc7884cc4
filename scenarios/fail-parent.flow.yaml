# failParentOnFailure is lazy. The parent only goes back to `waiting`; it fails when a worker
# fetches it, without its processor running or its attempts counting. Then the failure climbs.
flows:
  - name: order
    queueName: orders
    children:
      - name: payment
        queueName: payments
        opts: {jobId: payment, failParentOnFailure: true, attempts: 5}
        children:
          - {name: charge, queueName: cards, opts: {jobId: charge, failParentOnFailure: true}}
workers:
  - {queueName: cards}
  - {queueName: payments, at: 600ms}
  - {queueName: orders}
behaviors:
  - {match: {name: charge}, duration: 200ms, fail: card declined}
actions:
  - {at: 400ms, job: payment, call: getState}  # still waiting
expect:
  outcome: failed
  jobs:
    payment: {attemptsMade: 1, failedReason: "child bull:cards:charge failed"}
    order: {failedReason: "child bull:payments:payment failed"}
