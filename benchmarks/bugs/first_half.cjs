// The programs of first_half.py, as Node scripts that add their own jobs and make assertions.
const assert = require('node:assert');
const { Queue, WaitingChildrenError } = require('bullmq');
const { CRITICAL, add, call, connection, job, runOne, work } = require('./common.cjs');

runOne({
  double_charge(mended) {
    const charges = [];
    work('orders');
    work('cards', async (job) => {
      await call();
      if (!(mended && charges.includes(job.id))) charges.push(job.id);
      assert.ok(charges.length <= 1, 'charged twice');
      await job.updateProgress(100);
    });
    add(job('order', 'orders', {}, [job('charge', 'cards', CRITICAL)]));
  },

  lost_write(mended) {
    const [debits, credits] = [new Set(), new Set()];
    work('payouts', async () => assert.equal(credits.size, debits.size, 'money was lost'));
    work('bank', async (job) => {
      if ((mended ? credits : debits).has(job.id)) return;
      await call();
      debits.add(job.id);
      await call();
      credits.add(job.id);
    });
    add(job('payout', 'payouts', {}, [job('transfer', 'bank', CRITICAL)]));
  },

  saga_skips_a_failed_step(mended) {
    const held = new Set();
    const names = ['flight', 'hotel'];
    work('steps', async (job) => {
      await call();
      held.add(job.name);
      await call();
      return job.name;
    });
    work('trips', async (job) => {
      if (Object.keys(await job.getIgnoredChildrenFailures()).length === 0) return;
      const done = Object.values(await job.getChildrenValues());
      for (const name of mended ? names : done) held.delete(name);
      assert.equal(held.size, 0, 'a cancelled trip holds a booking');
    });
    const steps = names.map((name) => job(name, 'steps', { ignoreDependencyOnFailure: true }));
    add(job('trip', 'trips', {}, steps));
  },

  children_added_twice(mended) {
    const parts = new Queue('parts', { connection });
    work('parts');
    work('videos', async (job, token) => {
      if (!job.data.isSplit) {
        const parent = { id: job.id, queue: job.queueQualifiedName };
        for (const part of ['a', 'b']) {
          const jobId = mended ? `${job.id}-${part}` : undefined;
          await parts.add('part', {}, { parent, jobId, failParentOnFailure: true });
        }
        await job.updateData({ isSplit: true });
      }
      if (await job.moveToWaitingChildren(token)) throw new WaitingChildrenError();
      assert.ok(Object.keys(await job.getChildrenValues()).length <= 2, 'too many parts');
    });
    add(job('video', 'videos'));
  },

  marker_before_the_work(mended) {
    const sent = [];
    work('mail', async (job) => {
      if (job.data.isSent) return;
      if (!mended) await job.updateData({ isSent: true });
      await call();
      sent.push(job.id);
      if (mended) await job.updateData({ isSent: true });
    }).on('completed', () => assert.ok(sent.length > 0, 'no mail was sent'));
    add(job('welcome', 'mail', { attempts: 3 }));
  },

  two_workers_on_one_job(mended) {
    const invoices = [];
    async function invoice(job) {
      await call();
      if (invoices.includes(job.id)) return;
      await call();
      if (!(mended && invoices.includes(job.id))) invoices.push(job.id);
      assert.ok(invoices.length <= 1, 'invoiced twice');
    }
    work('invoices', invoice);
    work('invoices', invoice);
    add(job('march', 'invoices', { attempts: 3 }));
  },
});
