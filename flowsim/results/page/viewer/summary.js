// What the page opens on: the verdict, the findings and the critical path.
import { capitalised, clock, counted, linkButton, make, someOf, swatch, thousands } from './dom.js';
import { actText, jobLink } from './labels.js';
import { FAILED, NONE, withoutDefaultPrefix } from './run.js';
import { FAILED_AND_REMOVED, inState } from './search.js';

/**
 * @import { Part } from './dom.js'
 * @import { Call, Fault, Finding, RunIndex } from './run.js'
 * @import { View } from './view.js'
 */

/** @typedef {(jobs: number[], what: string) => void} Lister Lists these jobs in the timeline. */

/** @param {RunIndex} run @param {Lister} list @param {(state: string) => void} filter */
export function summaryOf(run, list, filter) {
  const { outcome, endTime, stopReason, states, colours, unmet, findings, bottleneck } = run.tables;
  const verdict = `${capitalised(outcome)} at ${clock(endTime)}`;
  const stateButton = (/** @type {string} */ word, /** @type {number} */ state, jobs = 0) => {
    const properties = { type: 'button', onclick: () => filter(word) };
    return make('button', properties, swatch(colours[state]), `${thousands(jobs)} ${word}`);
  };
  const counts = run
    .tally(run.all)
    .map(({ state, jobs }) => stateButton(states[state], state, jobs));
  const unseen = run.all.filter(inState(run, FAILED_AND_REMOVED, run.next.length)).length;
  if (unseen) counts.push(stateButton(FAILED_AND_REMOVED, FAILED, unseen));
  const cards = { first: 6, separator: '' };
  return [
    make(
      'div',
      { className: 'bar' },
      make('span', { id: 'verdict', className: outcome }, verdict),
      ...counts,
    ),
    ...[stopReason, run.tables.outsideNote].flatMap((text) => (text ? [make('p', {}, text)] : [])),
    ...someOf(
      unmet,
      ({ sentence, jobs }) =>
        card('cause', ['Not as expected', sentence], jobsLine(run, jobs, list)),
      cards,
    ),
    ...someOf(findings, (finding) => findingCard(run, finding, list), cards),
    ...(bottleneck ? [card('path', ['Bottleneck', bottleneck.replace('Bottleneck: ', '')])] : []),
    ...(run.tables.path.length ? [pathCard(run, list)] : []),
  ];
}

/**
 * Lists the faults, pauses, routine changes of workers and calls. Each moves the cursor there.
 * @param {View} view
 */
export function actsOf(view) {
  const { faults, calls, pauses } = view.run.tables;
  const entry = (/** @type {Fault | Call} */ act) => ({ time: act.time, text: actText(act) });
  const lists = {
    fault: faults.filter((fault) => !fault.quiet).map(entry),
    pause: pauses.map(({ queue_key, start, end }) => ({
      time: start,
      text: `Pause of queue ${withoutDefaultPrefix(queue_key)}, until ${end === null ? 'the end' : clock(end)}`,
    })),
    'worker event': faults.filter((fault) => fault.quiet).map(entry),
    call: calls.map(entry),
  };
  const line = (/** @type {{time: number, text: string}} */ { time, text }) =>
    make(
      'div',
      {},
      linkButton(clock(time), () => view.goToTime(time)),
      ` ${text}`,
    );
  return Object.entries(lists)
    .filter(([, entries]) => entries.length)
    .map(([noun, entries]) => {
      const open = noun === 'fault' || noun === 'pause';
      const lines = someOf(entries, line, { first: open ? 4 : 20, separator: '' });
      return make(
        'details',
        { open },
        make('summary', {}, counted(entries.length, noun)),
        ...lines,
      );
    });
}

/**
 * A card of the summary. Each line is a heading and then its text.
 * @param {string} kind @param {Part[][]} lines
 */
function card(kind, ...lines) {
  const paragraphs = lines
    .filter((line) => line.length > 1)
    .map(([heading, ...parts]) => make('p', {}, make('b', {}, heading, ': '), ...parts));
  return make('div', { className: `finding ${kind}` }, ...paragraphs);
}

/** @param {RunIndex} run @param {number[]} jobs @param {Lister} list */
function jobsLine(run, jobs, list) {
  const all = linkButton('list them in the timeline', () => list(jobs, 'jobs of a finding'));
  return [
    jobs.length > 1 ? 'Jobs' : 'Job',
    ...someOf(jobs, (job) => jobLink(run, job), { first: 3 }),
    ...(jobs.length > 1 ? [' · ', all] : []),
  ];
}

/** @param {RunIndex} run @param {number[]} jobs @param {(job: number) => string} [remark] */
function arrows(run, jobs, remark = () => '') {
  const show = (/** @type {number} */ job) => make('span', {}, jobLink(run, job), remark(job));
  return someOf(jobs, show, { first: 3, last: 2, separator: ' → ' });
}

/** @param {RunIndex} run @param {Finding} finding @param {Lister} list */
function findingCard(run, { sentence, remedy, isCause, jobs, involved }, list) {
  const chain = isCause && jobs.length ? run.lineage(jobs[0]) : [];
  const stateOf = (/** @type {number} */ job) => ` (${run.tables.states[run.stateAfter(job)]})`;
  return card(
    isCause ? 'cause' : '',
    [isCause ? 'Cause' : 'Warning', sentence],
    ['Remedy', remedy],
    ['Chain', ...(chain.length > 1 ? arrows(run, chain, stateOf) : [])],
    jobsLine(run, jobs.length > 1 ? jobs : [...new Set([...jobs, ...involved])], list),
  );
}

/** @param {RunIndex} run @param {Lister} list */
function pathCard(run, list) {
  const { path } = run.tables;
  const total = (/** @type {typeof path} */ steps) =>
    steps.reduce((sum, step) => sum + step.end - step.start, 0);
  const phases = [...Map.groupBy(path, (step) => step.phase)]
    .sort(([, a], [, b]) => total(b) - total(a))
    .map(([phase, steps]) => `${clock(total(steps))} ${phase}`);
  const jobs = [...run.path.keys()];
  const whose = run.children(NONE).length > 1 ? ' of the last flow' : '';
  return card('path', [
    `Critical path${whose}, ${clock(total(path))}`,
    ...arrows(run, jobs),
    ' · ',
    linkButton(phases.join(', '), () => list(jobs, 'jobs on the critical path')),
  ]);
}
