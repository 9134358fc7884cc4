// Reads the call stack, however the application has set up its own stack traces.

/**
 * Returns the innermost frames, leaving out flowsim's own.
 * @param {number} limit How many frames to look at.
 * @returns {NodeJS.CallSite[]}
 */
function callers(limit) {
  const sites = capture(limit, (_, frames) => frames);
  return sites.filter((/** @type {NodeJS.CallSite} */ site) => !fileOf(site).startsWith(__dirname));
}

/** Returns the stack as Node prints it. @param {number} limit @returns {string} */
function stackText(limit) {
  return capture(limit, undefined);
}

/**
 * @param {number} limit
 * @param {((error: Error, frames: NodeJS.CallSite[]) => unknown) | undefined} format
 * @returns {any}
 */
function capture(limit, format) {
  const { stackTraceLimit, prepareStackTrace } = Error;
  Object.assign(Error, { stackTraceLimit: limit, prepareStackTrace: format });
  const holder = { stack: undefined };
  Error.captureStackTrace(holder, capture);
  const { stack } = holder;
  Object.assign(Error, { stackTraceLimit, prepareStackTrace });
  return stack;
}

/** Returns a frame's file, or '' for a built-in function. @param {NodeJS.CallSite} site */
function fileOf(site) {
  return site.getFileName() ?? '';
}

module.exports = { callers, stackText, fileOf };
