import flowsim from 'bullmq-flowsim/vitest';
import { defineConfig } from 'vitest/config';

const { PGHOST = 'localhost', PGPORT = '5432' } = process.env;

export default defineConfig({
  plugins: [flowsim({ allow: `${PGHOST}:${PGPORT}` })],
  // Test files that share a database must take turns.
  test: { testTimeout: 120_000, fileParallelism: false },
});
