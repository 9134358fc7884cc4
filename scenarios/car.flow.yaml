# A chain runs from the leaf to the root, so the chassis is built first. Spare workers do not help.
flows:
  - name: engine
    queueName: assembly
    children:
      - name: wheels
        queueName: assembly
        children:
          - {name: chassis, queueName: assembly}
workers:
  - {queueName: assembly, count: 3}
behaviors:
  - duration: 200ms
expect:
  outcome: completed
  order: [chassis, wheels, engine]
  within: 600ms
