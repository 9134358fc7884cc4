// The programs of second_half.py, as Node scripts that add their own jobs and make assertions.
const assert = require('node:assert');
const { setTimeout: sleep } = require('node:timers/promises');
const { Queue, WaitingChildrenError } = require('bullmq');
const Redis = require('ioredis');
const { add, call, connection, job, runOne, work } = require('./common.cjs');

const LONG_ENOUGH = 900_000;

runOne({
  async parent_reads_too_early(mended) {
    const queue = new Queue('sources', { connection });
    let report;
    work('reports', async (job, token) => {
      if (mended && (await job.moveToWaitingChildren(token))) throw new WaitingChildrenError();
      report = Object.values(await job.getChildrenValues());
    });
    async function fetchSource(job) {
      await sleep(job.name === 'prices' ? 1000 : 100);
      return job.name;
    }
    work('sources', fetchSource);
    work('sources', fetchSource);
    const sources = [
      job('prices', 'sources', { continueParentOnFailure: true }),
      job('stock', 'sources', { ignoreDependencyOnFailure: true }),
    ];
    await add(job('report', 'reports', {}, sources));
    await sleep(LONG_ENOUGH);
    if (report) assert.equal(report.length, await queue.getCompletedCount(), 'a result is missing');
  },

  async producer_dies_between_adds(mended) {
    work('steps', call);
    const queue = new Queue('steps', { connection });
    if (mended || !(await queue.getJob('bill'))) {
      for (const name of ['bill', 'ship']) await queue.add(name, {}, { jobId: name });
    }
    assert.ok(await queue.getJob('ship'), 'billed and never shipped');
  },

  lock_left_behind(mended) {
    let [lock, isSynced] = [null, false];
    work('accounts', async (job) => {
      await call();
      if (lock && !(mended && lock === job.id)) return;
      lock = job.id;
      try {
        await call();
        isSynced = true;
      } finally {
        lock = null;
      }
    }).on('completed', () => assert.ok(isSynced, 'the account was never synced'));
    add(job('sync', 'accounts', { attempts: 3 }));
  },

  resumes_one_page_late(mended) {
    const pages = new Set();
    work('imports', async (job) => {
      let page = 'next' in job.data ? job.data.next + (mended ? 0 : 1) : 0;
      while (page < 6) {
        await call();
        pages.add(page++);
        if (page % 3 === 0) await job.updateData({ next: page });
      }
    }).on('completed', () => assert.equal(pages.size, 6, 'a page was skipped'));
    add(job('import', 'imports', { attempts: 3 }));
  },

  async swallowed_redis_error(mended) {
    const store = new Redis({ ...connection, maxRetriesPerRequest: 1 }).on('error', () => {});
    const queue = new Queue('receipts', { connection }).on('error', () => {});
    work('receipts', async (job) => {
      await call();
      const saving = store.set('receipt', job.id);
      await (mended ? saving : saving.catch(() => {}));
    }).on('error', () => {});
    await queue.add('receipt', {}, { jobId: 'r1', attempts: 3 });
    await sleep(LONG_ENOUGH);
    const isDone = (await queue.getJobState('r1')) === 'completed';
    assert.ok(!isDone || (await store.get('receipt')), 'the receipt was lost');
  },

  refunded_twice(mended) {
    const refunds = [];
    work('parcels');
    work('orders', async (job) => {
      if (Object.keys(await job.getIgnoredChildrenFailures()).length === 0) return;
      await call();
      if (!(mended && refunds.includes(job.id))) refunds.push(job.id);
      assert.ok(refunds.length <= 1, 'refunded twice');
      await job.log('refunded');
    });
    add(job('order', 'orders', {}, [job('ship', 'parcels', { ignoreDependencyOnFailure: true })]));
  },
});
