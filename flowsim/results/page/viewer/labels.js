// How jobs, groups, faults and calls are named in the page.
import { capitalised, clock, make, swatch, thousands } from './dom.js';
import { FAILED, NONE } from './run.js';

/**
 * @import { Row } from './rows.js'
 * @import { Call, Fault, RunIndex } from './run.js'
 */

const TAIL = 10; // how many characters at the end of a name are never cut
const ID_TAIL = 14;
const LONGEST_LINK = 70;
const CHARACTERS = new Intl.Segmenter();

/** Splits off the last few characters. An emoji is kept whole. @param {string} text */
function headAndTail(text, length = TAIL) {
  const ending = Array.from(CHARACTERS.segment(text.slice(-20 * length)), (each) => each.segment);
  const tail = ending.slice(-length).join('');
  return [text.slice(0, text.length - tail.length), tail];
}

/** A job's id as it is shown after its name: its end, or nothing if the two are equal. @param {RunIndex} run @param {number} job */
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

/** A link that opens a job. main.js handles clicks on it. @param {RunIndex} run @param {number} job */
export function jobLink(run, job) {
  let name = run.name(job);
  if (name.length > LONGEST_LINK) {
    name = `${[...name].slice(0, LONGEST_LINK / 2).join('')}…${headAndTail(name, 2 * TAIL)[1]}`;
  }
  const properties = { href: jobAddress(run, job), title: run.reference(job) };
  const link = make('a', properties, name + shortId(run, job));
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

/** @type {WeakMap<number[], {name: string, setbacks: [string, number][]}>} */
const groupSummaries = new WeakMap();

/** @param {RunIndex} run @param {number[]} group */
function groupSummary(run, group) {
  let summary = groupSummaries.get(group);
  if (!summary) {
    // The names in a group differ only in their numbers.
    const isOneName = group.every((job) => run.jobs.name[job] === run.jobs.name[group[0]]);
    const numbersOf = (/** @type {number} */ job) => run.name(job).match(/\d+/g) ?? [];
    const numbers = isOneName ? [] : group.map(numbersOf);
    let place = -1;
    const name = run.name(group[0]).replace(/\d+/g, (number) => {
      place++;
      return numbers.every((each) => each[place] === number) ? number : '*';
    });
    summary = { name, setbacks: setbacksWithin(run, group) };
    groupSummaries.set(group, summary);
  }
  return summary;
}

/** @param {RunIndex} run @param {number[]} jobs @returns {[string, number][]} */
function setbacksWithin(run, jobs) {
  return [...run.setbacksWithin].map(([word, counts]) => [
    word,
    jobs.reduce((sum, job) => sum + counts[job], 0),
  ]);
}

/**
 * The badges for a row's failures, stalls and retries. A closed row counts those that it hides.
 * @param {RunIndex} run @param {Row} row @param {number} failed failures that the row already shows
 */
function badges(run, { job, group, open }, failed) {
  const badge = (/** @type {string} */ word, /** @type {string} */ text) =>
    make('span', { className: `badge ${word}` }, text);
  const own = Object.entries(run.tables.setbacks).map(
    ([word, bit]) => /** @type {[string, number]} */ ([word, run.jobs.setbacks[job] & bit ? 1 : 0]),
  );
  const within = group ? groupSummary(run, group).setbacks : setbacksWithin(run, [job]);
  const isCounted = group || (open === false && `${within}` !== `${own}`);
  const counts = (isCounted ? within : own).filter(
    ([word, n]) => n > (word === 'failed' ? failed : 0),
  );
  return counts.map(([word, n]) => {
    const all = word === 'failed' && failed ? ' in all' : '';
    return badge(word, isCounted ? `${thousands(n)} ${word}${all}` : word);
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
  const name = (group ? groupSummary(run, group).name : run.name(job)).replace(/[\t-\r]/g, ' ');
  const [head, tail] = name.length > TAIL + 4 ? headAndTail(name) : ['', name];
  const status = (group ? tallyText(run, tally) : run.tables.states[state]) || 'not added yet';
  const line = (/** @type {Node[]} */ ...parts) => make('div', { className: 'line' }, ...parts);
  return make(
    'div',
    { className: 'lines', title: `${name}\n${group ? run.queueLabel(job) : run.reference(job)}` },
    line(
      make('span', { className: 'shrinks' }, head),
      make('span', {}, tail),
      group
        ? make('b', {}, ` ×${thousands(group.length)}`)
        : make('span', { className: 'shrinks id quiet' }, shortId(run, job)),
    ),
    line(
      swatch(run.tables.colours[state] ?? 'var(--line)'),
      make('span', { className: 'shrinks quiet status' }, remark + status),
      ...badges(run, row, tally.find((each) => each.state === FAILED)?.jobs ?? 0),
    ),
  );
}
