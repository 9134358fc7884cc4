# Finished jobs can be removed by the job's own option or by the worker's. The parent keeps its
# children's values either way. Beware: removeOnFail releases a parent as if nothing had failed.
flows:
  - name: album
    queueName: albums
    children:
      - {name: photo, queueName: photos, count: 3, opts: {jobId: photo}}
      - {name: cover, queueName: photos, opts: {removeOnComplete: true}}
      - {name: video, queueName: photos, opts: {removeOnFail: true}}
workers:
  - {queueName: photos, opts: {removeOnComplete: {count: 1}}}
  - {queueName: albums}
behaviors:
  - {match: {name: video}, duration: 100ms, fail: unknown codec}
  - {match: {name: album}, calls: [getDependenciesCount]}
  - {duration: 100ms, returns: resized}
expect:
  outcome: completed
  jobs: {photo-1: removed, photo-2: removed, photo-3: completed, cover: removed, video: removed}
