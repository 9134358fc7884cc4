# The limiter lets two jobs start in each 400 ms, however many slots are free.
flows:
  - name: campaign
    queueName: campaigns
    children:
      - {name: send, queueName: mail, count: 5}
workers:
  - {queueName: mail, opts: {concurrency: 10, limiter: {max: 2, duration: 400ms}}}
  - {queueName: campaigns}
behaviors:
  - {match: {name: send}, duration: 100ms}
expect:
  outcome: completed
  within: 900ms
