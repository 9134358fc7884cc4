# Removing a root takes its descendants with it, but is refused while one of them is locked.
flows:
  - name: export
    queueName: exports
    children:
      - {name: first-page, queueName: pages}
      - {name: second-page, queueName: pages, opts: {delay: 1h}}
workers:
  - {queueName: pages}
  - {queueName: exports}
behaviors:
  - duration: 400ms
actions:
  - {at: 200ms, job: export, call: remove}  # refused: first-page is active
  - {at: 600ms, job: export, call: remove}
expect:
  jobs: {"*": removed}
  within: 600ms
