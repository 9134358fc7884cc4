description: cron-parser reads a date with no zone in `tz`, and BullMQ reads it in the machine's.
start: "2025-11-01T20:00:00Z"
workers: [{queueName: q}]
behaviors: [{duration: 1s}]
actions:
  - queue: q
    call: upsertJobScheduler
    args: [west, {pattern: "0 * * * *", tz: america/new_york, startDate: "2025-11-02", endDate: "2025-11-02T08:00:00"}]
  - {at: 1s, queue: q, call: upsertJobScheduler, args: [east, {pattern: "7 23 * * *", tz: UTC+3, endDate: "2025-11-01T22:00"}]}
  - {at: 2s, queue: q, call: upsertJobScheduler, args: [plain, {pattern: "@daily", limit: 1}, {name: midnight}]}
  - {at: 3s, job: midnight, call: remove}
  - {at: 4s, queue: q, call: getJobSchedulers, args: [0, -1, true]}
