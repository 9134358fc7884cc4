const fake = typeof vi === 'undefined' ? jest : vi;

test('fake timers go on top', async () => {
  const start = Date.now();
  fake.useFakeTimers();
  const slept = sleep(5000);
  fake.advanceTimersByTime(5000);
  await slept;
  fake.useRealTimers();
  if (typeof vi !== 'undefined') vi.setSystemTime(0).useRealTimers();
  await sleep(60000);
  assert.strictEqual(Date.now() - start, 60000);
});
