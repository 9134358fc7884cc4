// The panel about the chosen job.
import { clock, linkButton, make, someOf, swatch } from './dom.js';
import { jobLink, tallyText } from './labels.js';
import { COMPLETED, NONE, REMOVED } from './run.js';
import { storyOf } from './story.js';

/**
 * @import { Part } from './dom.js'
 * @import { RunIndex } from './run.js'
 * @import { Lister } from './summary.js'
 * @import { View } from './view.js'
 */

/** @param {View} view @param {Lister} list @returns {Part[]} */
export function detailsOf(view, list) {
  const { run, chosen: job } = view;
  if (job === NONE) return [make('p', { className: 'quiet' }, 'Choose a job to read its story.')];
  const flow = run.flowOf(job);
  const button = (/** @type {string} */ text, /** @type {() => void} */ onclick) =>
    make('button', { type: 'button', onclick }, text);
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
    make('h3', {}, run.name(job)),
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
    ),
    ...moments,
  ];
}

/** @param {RunIndex} run @param {number} job @param {Lister} list @returns {Record<string, Part[]>} */
function factsOf(run, job, list) {
  const { states, colours } = run.tables;
  const [parent, policy, ending] = [run.jobs.parent[job], run.jobs.policy[job], run.ending[job]];
  const wasRemoved = ending !== REMOVED && run.stateAfter(job) === REMOVED;
  // Children that did not complete come first, and then those that took longest.
  const isDone = (/** @type {number} */ child) => +(run.ending[child] === COMPLETED);
  const children = run
    .children(job)
    .toSorted((a, b) => isDone(a) - isDone(b) || run.took[b] - run.took[a]);
  const [took, ran, waited] = [run.took, run.ran, run.waited].map((times) => clock(times[job]));
  return {
    Id: [run.ids[job]],
    Queue: [run.queueLabel(job)],
    State: [swatch(colours[ending]), states[ending], wasRemoved ? ', then removed' : ''],
    Time: [`${took} in all: ${ran} running, ${waited} waiting for a worker`],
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
