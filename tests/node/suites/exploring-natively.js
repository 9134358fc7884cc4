test('fails: add-on', async () => {
  require('./driver.node');
  assert.fail((await search('')).coverage);
});
