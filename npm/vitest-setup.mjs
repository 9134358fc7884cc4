// vitest runs this before each test file.
import { runInThisContext } from 'node:vm';
import * as vitest from 'vitest';

// In the vm pools, `require` would load flowsim into the tests' own context.
const { createRequire } = runInThisContext('process').getBuiltinModule('node:module');
const { attach } = createRequire(import.meta.url)('./engine.cjs').load('runners/vitest.cjs');

const settings = vitest.inject(/** @type {never} */ ('flowsim'));
attach(
  globalThis,
  settings,
  vitest,
  (/** @type {string} */ name) => import(/* @vite-ignore */ name),
);
