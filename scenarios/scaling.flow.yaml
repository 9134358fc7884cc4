# A pool grows from one worker to three and shrinks again. A worker that is closed or paused
# first finishes the job that it has.
flows:
  - name: render
    queueName: films
    children:
      - {name: frame, queueName: frames, count: 5}
workers:
  - {queueName: frames, name: farm, count: 1}
  - {queueName: films, name: editor}
behaviors:
  - {match: {name: frame}, duration: 400ms}
actions:
  - {at: 100ms, worker: editor, call: pause}
  - {at: 200ms, worker: farm, call: scale, args: [3]}
  - {at: 500ms, worker: farm, call: scale, args: [1]}
  - {at: 1400ms, worker: editor, call: resume}
expect:
  outcome: completed
  within: 1400ms
