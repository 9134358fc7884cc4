// Deals with work that keeps Node from being idle, and that flowsim is not already following.
//
// Most such work is short, and the clock simply stands still. If it goes on without using the CPU,
// it may be waiting for the clock or for nothing. A handle is then set aside and followed from
// there on. What has no handle, such as a native add-on's work, makes flowsim step without
// waiting for Node to be idle, and no faster than real time.
const { MessagePort } = require('node:worker_threads');
const { observe } = require('../patching.cjs');
const { Companion, activeTime, processCpuTime } = require('./companion.cjs');
const { referencedObjects } = require('./handles.cjs');
const { works } = require('./work.cjs');

const LOOK_EVERY = 10; // real milliseconds
// Time alone is no proof of hidden work, since one blocking call takes time too. So it also takes
// this many looks.
const LOOKS_BEFORE_JUDGING = 5;
// Node's names for requests that are under way, such as FSReqCallback and GetAddrInfoReqWrap.
const REQUEST = /Req/;

const resources = process.getActiveResourcesInfo.bind(process);

class HiddenWork extends Companion {
  constructor() {
    super('work inside Node or a native add-on', () => processCpuTime() - activeTime(performance));
    this.asked();
  }

  isReferenced() {
    return true;
  }
}

/** @type {HiddenWork | undefined} */
let work;
let looks = 0; // since Node was last idle

function noteIdle() {
  looks = 0;
  work?.end();
  work = undefined;
}

/** Whether flowsim has stopped waiting for Node to be idle. */
function isHolding() {
  return work !== undefined && works.has(work);
}

/** Called every LOOK_EVERY while Node is not idle. Returns true when it is time to step anyway. */
function look() {
  if (isHolding() || ++looks < LOOKS_BEFORE_JUDGING) return false;
  work ??= new HiddenWork();
  if (work.state() === 'working') return false;
  const owners = referencedObjects();
  if (owners.length > 0) {
    owners.forEach(follow);
    noteIdle();
    return false;
  }
  if (resources().includes('Timeout')) work.name = 'a timer on the real clock';
  works.add(work);
  return true;
}

/** @param {any} owner A message port, a file watcher, a socket or the like. */
function follow(owner) {
  const companion = new Companion(`an open ${owner.constructor?.name ?? 'handle'}`).follow(owner);
  // A port is referenced only if someone waits for its messages.
  if (owner instanceof MessagePort || owner.connecting) companion.asked();
  else companion.answered(0);
  // From then on `connections.cjs` follows it.
  if (owner.connecting) owner.prependOnceListener('connect', () => companion.end(true));
  for (const name of ['postMessage', 'write', 'send']) {
    if (typeof owner[name] === 'function') observe(owner, name, () => companion.asked());
  }
  for (const event of ['message', 'change']) owner.on?.(event, () => companion.answered());
  if (typeof owner.push === 'function') observe(owner, 'push', () => companion.answered());
  owner.once?.('close', () => companion.end());
}

/** Whether the last event has left an immediate to run, while Node is never idle. */
function isInMidStep() {
  return isHolding() && resources().some((name) => name === 'Immediate');
}

/** Whether the event loop is kept going by setImmediate alone. */
function isSpinning() {
  const names = resources();
  return names.includes('Immediate') && !names.some((name) => REQUEST.test(name));
}

function keepsNodeAlive() {
  return isHolding() || resources().includes('Immediate');
}

module.exports = { LOOK_EVERY, noteIdle, look, isHolding, isInMidStep, isSpinning, keepsNodeAlive };
