# A job adds children while it runs, parks itself with moveToWaitingChildren, and is started
# again when they are done. Parking uses no attempt.
flows:
  - {name: crawl, queueName: sites}
workers:
  - {queueName: sites}
  - {queueName: pages, opts: {concurrency: 2}}
behaviors:
  - match: {name: crawl}
    calls: [getChildrenValues]
    duration: 100ms
    addChildren:
      - {name: page, queueName: pages, count: 2}
  - {match: {name: page}, duration: 200ms, returns: 200}
expect:
  outcome: completed
  order: [page, crawl]
  jobs:
    crawl: {attemptsMade: 1}
