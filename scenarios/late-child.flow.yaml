# A flow's root may name a parent that exists already, and so joins its tree.
flows:
  - name: invoice
    queueName: invoices
    opts: {jobId: invoice}
    children:
      - {name: goods, queueName: lines}
  - {name: shipping, queueName: lines, at: 100ms, opts: {parent: {id: invoice, queue: "bull:invoices"}}}
workers:
  - {queueName: lines}
  - {queueName: invoices}
behaviors:
  - duration: 200ms
expect:
  order: [goods, shipping, invoice]
