# A day of orders. Traffic peaks in office hours, an autoscaler follows it, the payment provider
# is down for twenty minutes at noon, and a new release is rolled out at 15:00.
arrivals:
  orders: {rate: {0h: 1/h, 8h: 6/h, 18h: 2/h}, for: 1d}
flows:
  - name: order
    queueName: orders
    arrivals: orders
    weight: 9
    children:
      - &charge {name: charge, queueName: steps, opts: {attempts: 9, backoff: {type: exponential, delay: 15s}}}
  - name: wholesale
    queueName: orders
    arrivals: orders
    children:
      - *charge
      - {name: pack, queueName: steps, count: {distribution: uniform, min: 5, max: 20}}
  - {name: settle, queueName: orders, arrivals: {cron: "0 2 * * *", for: 1d}}
workers:
  - {queueName: orders}
  - queueName: steps
    name: fleet
    autoscale: {min: 1, max: 6, backlogPerWorker: 3, every: 30s, startup: 45s, cooldown: 10m}
behaviors:
  - {match: {name: charge}, duration: {distribution: lognormal, mean: 8s, stddev: 6s}, timeout: 30s}
  - {match: {name: pack}, duration: {distribution: uniform, min: 30s, max: 90s}}
  - {match: {name: charge}, at: 12h, for: 20m, fail: the provider is down}
actions:
  - {at: 15h, worker: fleet, call: deploy, args: [{grace: 2m, startup: 45s}]}
expect:
  outcome: completed
  repeats: 0
