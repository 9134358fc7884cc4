// Tells the application's own code from libraries. Code under node_modules is a library, unless a
// processor is defined in its package, so that where the application is installed does not matter.
const { callers, fileOf, stackText } = require('./stacks.cjs');

const FRAMES = 40;
const PACKAGE = /\/[^(]*\/node_modules\/(@[^/]+\/)?[^/]+\//;
const FILE_AND_LINE = /([^/\\(]+:\d+):\d+\)?$/;
const CALL_OF_PROCESSOR = /\b(callP|p)rocessJob\b.*node_modules/;

/** @type {Set<string>} */
const processorPackages = new Set();

/** @param {string} place A file, or a line of a stack trace. */
function isOwn(place) {
  if (!/[/.]/.test(place) || /\bnode:/.test(place) || place.includes(__dirname)) return false;
  const folder = packageOf(place);
  return folder === undefined || processorPackages.has(folder);
}

/** @param {string} place */
function packageOf(place) {
  return PACKAGE.exec(place)?.[0].replace(/^\/+/, '/');
}

/** Returns the frames that a processor has put on the stack, innermost first. */
function processorFrames() {
  const all = stackText(FRAMES).split('\n').slice(1);
  const end = all.findIndex((frame) => CALL_OF_PROCESSOR.test(frame));
  if (end < 0) return all;
  const frames = all.slice(0, end).filter((frame) => !frame.includes(__dirname));
  const folder = packageOf(frames.at(-1) ?? '');
  // A sandboxed processor's outermost frame is BullMQ's, and that package is not the user's.
  if (folder && folder !== packageOf(all[end])) processorPackages.add(folder);
  return frames;
}

/** Returns FILE:LINE for each of the processor's own frames, innermost first. */
function ownLines() {
  return processorFrames()
    .filter(isOwn)
    .flatMap((frame) => FILE_AND_LINE.exec(frame)?.[1] ?? []);
}

/**
 * Returns the frame that has called into flowsim.
 * @param {(file: string) => boolean} [isSkipped] For files that only pass the call on.
 */
function caller(isSkipped = () => false) {
  return callers(12).find((site) => !isSkipped(fileOf(site)));
}

/** @param {NodeJS.CallSite | undefined} site */
function isOwnSite(site) {
  return site !== undefined && isOwn(fileOf(site));
}

module.exports = { caller, isOwn, isOwnSite, ownLines, processorFrames };
