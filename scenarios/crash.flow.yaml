# A worker dies in the middle of a job and comes back. The lock lapses, a stalled check finds the
# job, and it runs again from the start. With BullMQ's default of 30s that takes a minute.
flows:
  - name: video
    queueName: videos
    children:
      - {name: encode, queueName: encodes}
workers:
  - {queueName: encodes, name: encoder, opts: {lockDuration: 400ms, stalledInterval: 300ms}}
  - {queueName: videos}
behaviors:
  - {match: {name: encode}, duration: 600ms}
actions:
  - {when: {job: encode, becomes: active, after: 50ms}, worker: encoder, call: crash}
  - {at: 500ms, worker: encoder, call: restart}
expect:
  outcome: completed
  within: 1400ms
