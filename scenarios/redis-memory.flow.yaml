# Events arrive faster than the worker takes them, and completed ones are kept, so Redis fills up.
# It then answers adds with OOM. The busy worker goes on, since Redis lets a script that begins
# with a delete run to its end. With `allkeys-lru` as a second argument, jobs are evicted instead.
flows:
  - {name: event, queueName: events, count: 400, every: 10ms}
workers:
  - {queueName: events}
behaviors:
  - {duration: 20ms}
actions:
  - {call: limitMemory, args: [1500kb]}  # an empty Redis takes nine tenths of that
expect:
  outcome: completed
