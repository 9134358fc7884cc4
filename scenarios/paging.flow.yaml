# getDependencies takes a cursor and a count for each kind of child. Redis returns a small hash
# whole, whatever the count, so all 30 values come in the first page.
flows:
  - name: survey
    queueName: surveys
    children:
      - {name: answer, queueName: answers, count: 30}
      - {name: late-answer, queueName: answers, opts: {delay: 600ms}}
workers:
  - {queueName: answers, opts: {concurrency: 10}}
  - {queueName: surveys}
actions:
  - at: 300ms
    job: survey
    call: getDependencies
    args: [{processed: {cursor: 0, count: 10}, unprocessed: {cursor: 0, count: 10}}]
expect:
  outcome: completed
