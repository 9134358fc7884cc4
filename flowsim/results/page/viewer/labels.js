// How jobs, groups, faults and calls are named in the page.
import { bisect, capitalised, clock, make, swatch, thousands } from './dom.js';
import { FAILED, NONE } from './run.js';

/**
 * @import { Row } from './rows.js'
 * @import { Call, Fault, RunIndex } from './run.js'
 */

const TAIL = 10; // how many characters at the end of a name are never cut
const ID_TAIL = 14;
const LONGEST_LINK = 70;
const RIGHT_TO_LEFT =
  /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const CHARACTERS = new Intl.Segmenter();

/** Splits off the last few characters. An emoji is kept whole. @param {string} text */
function headAndTail(text, length = TAIL) {
  const ending = Array.from(CHARACTERS.segment(text.slice(-20 * length)), (each) => each.segment);
  const tail = ending.slice(-length).join('');
  return [text.slice(0, text.length - tail.length), tail];
}

/**
 * A job's id as it is shown after its name: its end, or nothing if the two are equal.
 * @param {RunIndex} run @param {number} job
 */
function shortId(run, job) {
  const [id, name] = [run.ids[job], run.name(job)];
  if (id === name) return '';
  const repeatsName = id.length > name.length + 8 && id.startsWith(`${name}-`);
  const [head, tail] = headAndTail(repeatsName ? id.slice(name.length + 1) : id, ID_TAIL);
  return ` #${head && '…'}${tail}`;
}

/** @param {RunIndex} run @param {number} job */
export function jobAddress(run, job) {
  return `#job=${encodeURIComponent(run.reference(job).toWellFormed()).replaceAll('%3A', ':')}`;
}

/**
 * A link that opens a job. main.js handles clicks on it.
 * @param {RunIndex} run @param {number} job
 */
export function jobLink(run, job) {
  let name = run.name(job);
  if (name.length > LONGEST_LINK) {
    name = `${[...name].slice(0, LONGEST_LINK / 2).join('')}…${headAndTail(name, 2 * TAIL)[1]}`;
  }
  const properties = { href: jobAddress(run, job), title: run.reference(job) };
  const link = make('a', properties, make('bdi', {}, name), shortId(run, job));
  link.dataset.job = String(job);
  return link;
}

/** @param {Fault | Call} act */
export function actText(act) {
  if ('call' in act)
    return `${act.target}.${act.call}()${act.error ? ` failed: ${act.error}` : ''}`;
  const until = act.until === null ? '' : `, until ${clock(act.until)}`;
  return `${capitalised(act.fault)} of ${act.target}${until}`;
}

/** @param {RunIndex} run @param {{state: number, jobs: number}[]} tally */
export function tallyText(run, tally) {
  return tally.map((each) => `${thousands(each.jobs)} ${run.tables.states[each.state]}`).join(', ');
}

/** @type {WeakMap<number[], string>} */
const groupNames = new WeakMap();

/**
 * The name of a group, with a star for each number that varies.
 * @param {RunIndex} run @param {number[]} group
 */
function groupName(run, group) {
  let name = groupNames.get(group);
  if (name === undefined) {
    const isOneName = group.every((job) => run.jobs.name[job] === run.jobs.name[group[0]]);
    const numbersOf = (/** @type {number} */ job) => run.name(job).match(/\d+/g) ?? [];
    const numbers = isOneName ? [] : group.map(numbersOf);
    let place = -1;
    name = run.name(group[0]).replace(/\d+/g, (number) => {
      place++;
      return numbers.every((each) => each[place] === number) ? number : '*';
    });
    groupNames.set(group, name);
  }
  return name;
}

/** @type {WeakMap<Row, Record<string, number[]>>} */
const hiddenSetbacks = new WeakMap();

/**
 * How many of a row's jobs and their descendants have had a setback after `changeCount` changes.
 * @param {RunIndex} run @param {Row} row @param {string} word @param {number} changeCount
 */
function setbacksWithin(run, row, word, changeCount) {
  const known = hiddenSetbacks.get(row) ?? {};
  hiddenSetbacks.set(row, known);
  known[word] ??= run
    .subtrees(row.group ?? [row.job])
    .map((job) => run.firstSetback(job, word))
    .filter(Number.isFinite)
    .sort((a, b) => a - b);
  return bisect(known[word].length, (index) => known[word][index] >= changeCount);
}

/**
 * The badges for the failures, stalls and retries so far. A closed row counts those that it hides.
 * @param {RunIndex} run @param {Row} row @param {number} changeCount
 * @param {number} failed failures that the row already shows
 */
function badges(run, row, changeCount, failed) {
  const words = Object.keys(run.tables.setbacks);
  const own = words.map((word) => Number(run.firstSetback(row.job, word) < changeCount));
  const hides = row.group || row.open === false;
  const counts = hides ? words.map((word) => setbacksWithin(run, row, word, changeCount)) : own;
  const isCounted = row.group || counts.some((count, index) => count !== own[index]);
  return words.flatMap((word, index) => {
    const shown = word === 'failed' ? failed : 0;
    if (counts[index] <= shown) return [];
    const text = isCounted ? `${thousands(counts[index])} ${word}${shown ? ' in all' : ''}` : word;
    return [make('span', { className: `badge ${word}` }, text)];
  });
}

/**
 * The two lines of a row: its name, and its state after `changeCount` changes.
 * @param {RunIndex} run @param {Row} row @param {number} changeCount @param {string} remark
 */
export function rowLines(run, row, changeCount, remark) {
  const { job, group } = row;
  const tally = run.tally(group ?? [job], changeCount);
  const state = tally[0]?.state ?? NONE;
  const name = (group ? groupName(run, group) : run.name(job)).replace(/[\t-\r]/g, ' ');
  // Head and tail are laid out from left to right, so a right-to-left name is not split.
  let [head, tail] = name.length > TAIL + 4 ? headAndTail(name) : ['', name];
  if (RIGHT_TO_LEFT.test(name)) [head, tail] = [name, ''];
  const status = (group ? tallyText(run, tally) : run.tables.states[state]) || 'not added yet';
  const line = (/** @type {Node[]} */ ...parts) => make('div', { className: 'line' }, ...parts);
  return make(
    'div',
    { className: 'lines', title: `${name}\n${group ? run.queueLabel(job) : run.reference(job)}` },
    line(
      make('span', { className: 'shrinks', dir: 'auto' }, head),
      make('span', {}, tail),
      group
        ? make('b', {}, ` ×${thousands(group.length)}`)
        : make('span', { className: 'shrinks id quiet' }, shortId(run, job)),
    ),
    line(
      swatch(run.tables.colours[state] ?? 'var(--line)'),
      make('span', { className: 'shrinks quiet status' }, remark + status),
      ...badges(run, row, changeCount, tally.find((each) => each.state === FAILED)?.jobs ?? 0),
    ),
  );
}
