description: Pause, pause without waiting, resume, close and a forced close.
flows:
  - {name: a, queueName: paused, count: 3}
  - {name: b, queueName: closed, count: 3}
  - {name: c, queueName: forced, count: 2}
  - {name: d, queueName: hasty, count: 2, at: 300}
workers:
  - {queueName: paused, name: one}
  - {queueName: closed, name: two}
  - {queueName: forced, name: three}
  - {queueName: hasty, name: four}
behaviors: [{duration: 300}]
actions:
  - {at: 150, worker: one, call: pause}
  - {at: 150, worker: two, call: close}
  - {at: 150, worker: three, call: close, args: [true]}
  - {at: 150, worker: four, call: pause, args: [true]}
  - {at: 600, worker: one, call: resume}
