// The plugin for vitest.
const path = require('node:path');
const { beginRun, settingsFrom } = require('./engine.cjs');

const SETUP_FILE = path.join(__dirname, 'vitest-setup.mjs');

/**
 * Adds flowsim to one project, unless it has it already.
 * @param {any} project @param {object} settings
 */
function addTo(project, settings) {
  if (project.config.setupFiles.includes(SETUP_FILE)) return;
  project.config.setupFiles.unshift(SETUP_FILE);
  project.provide('flowsim', settings);
}

/** @param {Record<string, unknown>} [options] */
function flowsim(options) {
  return {
    name: 'flowsim',
    /** @param {any} config */
    config(config) {
      if (!process.env.VITEST && !config.test) return;
      config.test ??= {};
      const { setupFiles = [], globalSetup = [], provide } = config.test;
      // flowsim's set-up files go first, so that the project's own run under flowsim.
      Object.assign(config.test, {
        setupFiles: [SETUP_FILE, setupFiles].flat(),
        globalSetup: [path.join(__dirname, 'vitest-global-setup.mjs'), globalSetup].flat(),
        provide: { ...provide, flowsim: settingsFrom(options) },
      });
      if (process.env.VITEST) beginRun();
    },
    /**
     * Otherwise vite 6 refuses a set-up file that is outside the project, as in a monorepo.
     * @param {any} config
     */
    configResolved(config) {
      if (process.env.VITEST) config.server.fs.allow.push(__dirname);
    },
  };
}

module.exports = Object.assign(flowsim, { addTo });
