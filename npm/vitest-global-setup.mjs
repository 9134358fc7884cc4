// Projects do not inherit the plugins of the root configuration, and their tests would then reach
// the real Redis. So a plugin at the root covers every project.
import { createRequire } from 'node:module';

const require = createRequire(import.meta.url);

/** @param {any} project */
export default function setup(project) {
  require('./engine.cjs').beginRun();
  if (!project.isRootProject()) return;
  const { flowsim: settings } = project.getProvidedContext();
  for (const each of project.vitest.projects) require('./vitest.cjs').addTo(each, settings);
}
