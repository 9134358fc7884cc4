// The panel about the chosen job.
import { clock, linkButton, make, someOf, swatch, thousands } from './dom.js';
import { jobAddress, jobLink, tallyText } from './labels.js';
import { COMPLETED, NONE, REMOVED } from './run.js';
import { storyOf } from './story.js';

/**
 * @import { Part } from './dom.js'
 * @import { RunIndex } from './run.js'
 * @import { Lister } from './summary.js'
 * @import { View } from './view.js'
 */

/**
 * @param {View} view
 * @param {{list: Lister, close: () => void, showInTree?: () => void, hasAddress: boolean}} page
 * @returns {Part[]}
 */
export function detailsOf(view, { list, close, showInTree, hasAddress }) {
  const { run, chosen: job } = view;
  if (job === NONE) return [make('p', { className: 'quiet' }, 'Choose a job to read its story.')];
  const flow = run.flowOf(job);
  const moments = someOf(
    storyOf(run, job),
    ({ time, parts, isTrouble }) =>
      make(
        'div',
        { className: isTrouble ? 'moment trouble' : 'moment' },
        linkButton(clock(time), () => view.goToTime(time)),
        make('div', {}, ...parts()),
      ),
    { first: 30, last: 15, separator: '' },
  );
  return [
    make(
      'div',
      { className: 'title' },
      make('h3', { dir: 'auto' }, run.name(job)),
      button('Close', close),
    ),
    make(
      'dl',
      {},
      ...Object.entries(factsOf(run, job, list))
        .filter(([, parts]) => parts.length)
        .flatMap(([term, parts]) => [make('dt', {}, term), make('dd', {}, ...parts)]),
    ),
    make(
      'div',
      { className: 'bar' },
      button('Zoom to job', () => view.fit([job])),
      ...(flow.length > 1 ? [button('Zoom to flow', () => view.fit(flow))] : []),
      ...(hasAddress ? [copyButton(new URL(jobAddress(run, job), location.href).href)] : []),
      ...(showInTree ? [button('Clear the filters to show it', showInTree)] : []),
    ),
    ...moments,
  ];
}

/** @param {string} text @param {() => void} onclick */
function button(text, onclick) {
  return make('button', { type: 'button', onclick }, text);
}

/**
 * Where the browser gives no access to the clipboard, it shows the address.
 * @param {string} address
 */
function copyButton(address) {
  const copy = button('Copy link', async () => {
    try {
      await navigator.clipboard.writeText(address);
      copy.textContent = 'Link copied';
    } catch {
      const field = make('input', { value: address, readOnly: true, ariaLabel: 'Link' });
      copy.replaceWith(field);
      field.select();
    }
  });
  return copy;
}

/** @param {RunIndex} run @param {number} job */
function timeSpent(run, job) {
  const changes = run.changesOf(job);
  const adds = changes.filter((change) => run.isAdd(change));
  const lost = { stalled: 0, crashed: 0, unrun: 0 };
  for (const change of changes.slice(changes.indexOf(adds[adds.length - 1]))) {
    const ending = run.tables.endings[change];
    if (ending) lost[ending] += run.until(change) - run.changes.time[change];
  }
  const parts = [`${clock(run.ran[job] - lost.stalled - lost.crashed - lost.unrun)} running`];
  if (lost.stalled) parts.push(`${clock(lost.stalled)} lost to a stall`);
  if (lost.crashed) parts.push(`${clock(lost.crashed)} lost to a crash`);
  parts.push(`${clock(run.waited[job])} waiting`);
  const which = adds.length > 1 ? `, in the last of ${thousands(adds.length)} uses of its id` : '';
  return `${clock(run.took[job])} in all${which}: ${parts.join(', ')}`;
}

/**
 * @param {RunIndex} run @param {number} job @param {Lister} list @returns {Record<string, Part[]>}
 */
function factsOf(run, job, list) {
  const { states, colours } = run.tables;
  const [parent, policy, ending] = [run.jobs.parent[job], run.jobs.policy[job], run.ending[job]];
  const wasRemoved = ending !== REMOVED && run.stateAfter(job) === REMOVED;
  // Children that did not complete come first, and then those that took longest.
  const isDone = (/** @type {number} */ child) => +(run.ending[child] === COMPLETED);
  const children = run
    .children(job)
    .toSorted((a, b) => isDone(a) - isDone(b) || run.took[b] - run.took[a]);
  return {
    Id: [run.ids[job]],
    Queue: [run.queueLabel(job)],
    'At the end': [swatch(colours[ending]), states[ending], wasRemoved ? ', then removed' : ''],
    Time: [timeSpent(run, job)],
    Policy: policy ? [run.texts[policy]] : [],
    Parent: parent === NONE ? [] : [jobLink(run, parent)],
    Children: children.length
      ? [
          linkButton(tallyText(run, run.tally(children)), () => list(children, 'children')),
          make('div', {}, ...someOf(children, (child) => jobLink(run, child), { first: 4 })),
        ]
      : [],
  };
}
