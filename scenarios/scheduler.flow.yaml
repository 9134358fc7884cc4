# Two job schedulers, on the night when Paris goes from 02:00 straight to 03:00.
#
# `backup` is due at 02:30, which does not exist that night, so it runs at 03:30. `sync` is due
# every 10 minutes but takes 25. Each job adds the next only when it starts, so `sync` does not
# pile up: it runs back to back, and the times that it misses are skipped.
start: "2025-03-30T01:00:00+01:00"
workers:
  - {queueName: backups}
  - {queueName: syncs}
behaviors:
  - {match: {name: backup}, duration: 5m}
  - {match: {name: sync}, duration: 25m}
actions:
  - queue: backups
    call: upsertJobScheduler
    # The scheduler's id, when it repeats, and a template for its jobs.
    args: [nightly, {pattern: "30 2 * * *", tz: Europe/Paris, limit: 1}, {name: backup, opts: {attempts: 3}}]
  - {queue: syncs, call: upsertJobScheduler, args: [sync, {every: 10m}]}
  # Without this, a `limit` or an `endDate`, the scenario would need an `until`.
  - {at: 95m, queue: syncs, call: removeJobScheduler, args: [sync]}
expect:
  outcome: completed
  repeats: 0
