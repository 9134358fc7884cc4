// Joins the parts of the page to each other, to the keyboard and to the address.
import { detailsOf } from './details.js';
import { clock, counted, find, make, thousands, update } from './dom.js';
import { actText, jobAddress, jobLink } from './labels.js';
import { Overview } from './overview.js';
import { FoldedTree, JobSearch } from './rows.js';
import { loadRun, NONE } from './run.js';
import { actsOf, summaryOf } from './summary.js';
import { Timeline } from './timeline.js';
import { View } from './view.js';

/**
 * @import { Filter } from './rows.js'
 * @import { RunIndex } from './run.js'
 */

const ZOOM_STEP = 2;
const PAN_STEP = 0.25;
// In a notebook the page has no address of its own, and the history is the notebook's.
const HAS_ADDRESS = location.protocol !== 'about:';

class Viewer {
  /** @param {RunIndex} run */
  constructor(run) {
    this.run = run;
    this.view = new View(run, () => this.#draw());
    this.tree = new FoldedTree(run);
    this.search = new JobSearch(run);
    this.overview = new Overview(this.view);
    this.timeline = new Timeline(this.view, {
      choose: (job) => this.#choose(job),
      refold: () => this.#list(true),
    });
    this.inputs = {
      text: find('#search', HTMLInputElement),
      state: find('#state', HTMLSelectElement),
      queue: find('#queue', HTMLSelectElement),
      order: find('#order', HTMLSelectElement),
    };
    this.inSpan = find('#in-span', HTMLInputElement);
    this.listedSpan = ''; // the span that was shown when the jobs were last listed
    /** @type {{jobs: number[], what: string} | undefined} Jobs that a link asked to list. */
    this.scope = undefined;
  }

  /** @param {number[]} jobs @param {string} what */
  listOnly = (jobs, what) => {
    this.#clearFilters();
    this.scope = { jobs, what };
    this.#list();
    this.#goToTimeline();
  };

  start() {
    const filterByState = (/** @type {string} */ state) => {
      this.#clearFilters();
      this.inputs.state.value = state;
      this.#list();
      this.#goToTimeline();
    };
    find('#summary').append(...summaryOf(this.run, this.listOnly, filterByState));
    find('#acts').append(...actsOf(this.view));
    this.#setUpControls();
    find('main').hidden = false;
    this.#list();
    this.#repaint();
    this.#followAddress();
    addEventListener('hashchange', () => this.#followAddress());
    addEventListener('resize', () => this.#repaint());
    matchMedia('(prefers-color-scheme: dark)').addEventListener('change', () => this.#repaint());
    // A scroll bar, or a notebook's panel, can change the width without a resize of the window.
    new ResizeObserver(() => requestAnimationFrame(() => this.#repaint())).observe(find('header'));
  }

  #setUpControls() {
    const { run, view, inputs } = this;
    for (const word of new Set([...run.tables.states, ...Object.keys(run.tables.setbacks)])) {
      if (run.all.some(this.search.inState(word))) inputs.state.add(new Option(word, word));
    }
    for (const queue of [...this.search.queues.keys()].sort()) {
      inputs.queue.add(new Option(queue, queue));
    }
    inputs.text.addEventListener('input', () => this.#list());
    for (const select of [inputs.state, inputs.queue, inputs.order, this.inSpan]) {
      select.addEventListener('change', () => this.#list());
    }
    const slider = find('#slider', HTMLInputElement);
    slider.max = String(view.eventCount);
    slider.addEventListener('input', () => view.goToStep(slider.valueAsNumber));

    /** @type {[button: string, keys: string[], action: () => void][]} */
    const commands = [
      ['#zoom-in', ['w', '+', '='], () => view.zoom(ZOOM_STEP)],
      ['#zoom-out', ['s', '-'], () => view.zoom(1 / ZOOM_STEP)],
      ['#zoom-all', ['0'], () => view.show(0, view.whole)],
      ['#previous', [','], () => view.goToStep(view.step - 1)],
      ['#next', ['.'], () => view.goToStep(view.step + 1)],
      ['#clear', [], () => this.#showTree()],
      ['', ['a'], () => view.pan(-PAN_STEP)],
      ['', ['d'], () => view.pan(PAN_STEP)],
      ['', ['f'], () => view.chosen !== NONE && view.fit([view.chosen])],
      ['', ['/'], () => inputs.text.focus()],
      ['', ['escape'], () => this.#goToTimeline()],
    ];
    for (const [button, , action] of commands) {
      if (button) find(button).addEventListener('click', action);
    }
    addEventListener('keydown', (event) => {
      const isTyping = Object.values(inputs).some((input) => input === event.target);
      const command = commands.find(([, keys]) => keys.includes(event.key.toLowerCase()));
      if (event.target === inputs.text && ['Enter', 'ArrowDown'].includes(event.key)) {
        this.timeline.element.focus();
      } else if (command && !isTyping && !event.ctrlKey && !event.metaKey && !event.altKey) {
        command[2]();
      } else return;
      event.preventDefault();
    });
    addEventListener('click', (event) => {
      const job = /** @type {HTMLElement} */ (event.target).dataset?.job;
      if (job === undefined || (HAS_ADDRESS && (event.ctrlKey || event.metaKey))) return;
      event.preventDefault();
      this.#choose(Number(job), true);
    });
  }

  /** Lists the tree or, if any filter is set, the jobs that match. */
  #list(inPlace = false) {
    const { inputs, scope, run, view } = this;
    const filter = {
      text: inputs.text.value.trim(),
      state: inputs.state.value,
      queue: inputs.queue.value,
      order: /** @type {Filter['order']} */ (inputs.order.value),
      among: scope?.jobs,
      span: this.inSpan.checked ? [view.from, view.to] : undefined,
    };
    this.listedSpan = `${filter.span}`;
    const isFiltered = Object.values(filter).some(Boolean);
    const rows = isFiltered ? this.search.rows(filter) : this.tree.rows();
    const total = scope
      ? `${thousands(scope.jobs.length)} ${scope.what}`
      : counted(run.all.length, 'job');
    find('#found').textContent = isFiltered ? `${thousands(rows.length)} of ${total}` : total;
    find('#clear', HTMLButtonElement).disabled = !isFiltered;
    this.timeline.order = filter.order;
    this.timeline.list(rows, inPlace);
  }

  #clearFilters() {
    for (const input of Object.values(this.inputs)) input.value = '';
    this.inSpan.checked = false;
    this.scope = undefined;
  }

  /** Goes back to the tree, open at the chosen job. */
  #showTree() {
    this.#clearFilters();
    if (this.view.chosen !== NONE) this.tree.reveal(this.view.chosen);
    this.#list(true);
    this.timeline.goTo(this.view.chosen);
  }

  #goToTimeline() {
    find('#jobs-heading').scrollIntoView();
    this.timeline.element.focus({ preventScroll: true });
  }

  /** @param {number} job @param {boolean} byLink the reader has not seen the job's row yet */
  #choose(job, byLink = false) {
    const address = jobAddress(this.run, job);
    if (HAS_ADDRESS && job !== this.view.chosen) history.pushState(null, '', address);
    this.#open(job, byLink);
  }

  /** @param {number} job @param {boolean} byLink */
  #open(job, byLink) {
    const { view, run } = this;
    const details = find('#details');
    view.chosen = job;
    details.replaceChildren(...detailsOf(view, this.listOnly));
    details.scrollTop = 0;
    if (job !== NONE && !this.timeline.goTo(job)) this.#showTree();
    if (job !== NONE && byLink) view.fit(run.flowOf(job));
    else this.#draw();
    if (job === NONE) return;
    const isBeside = details.offsetTop === this.timeline.element.offsetTop;
    if (byLink && isBeside) find('#jobs-heading').scrollIntoView();
    details.scrollIntoView({ block: 'nearest' });
    if (byLink || !isBeside) details.focus({ preventScroll: true });
  }

  #followAddress() {
    const reference = /^#job=(.*)/s.exec(location.hash)?.[1];
    // An id may be written as it is, with a percent sign that starts no escape.
    const decoded = new URLSearchParams(`job=${reference?.replace(/[+&]/g, encodeURIComponent)}`);
    const wanted = decoded.get('job') ?? '';
    const jobs = reference === undefined ? [] : this.run.referred(wanted);
    if (jobs.length > 1) this.listOnly(jobs, 'jobs with that id');
    this.#open(jobs[0] ?? NONE, true);
    if (reference !== undefined && !jobs.length) {
      find('#details').replaceChildren(make('p', {}, `This run has no job ${wanted}.`));
      find('#details').scrollIntoView({ block: 'nearest' });
    }
  }

  #repaint() {
    this.overview.paint();
    this.timeline.layOut();
    this.#draw();
  }

  #draw() {
    const { view, run } = this;
    this.overview.draw();
    if (this.inSpan.checked && this.listedSpan !== `${[view.from, view.to]}`) this.#list();
    else this.timeline.draw();
    const event = view.event();
    const what =
      typeof event !== 'number'
        ? [actText(event)]
        : event === NONE
          ? ['nothing has happened yet']
          : [
              jobLink(run, run.changes.job[event]),
              ` → ${run.tables.states[run.changes.state[event]]}`,
            ];
    const place = `event ${thousands(view.step)} of ${thousands(view.eventCount)}`;
    const when = view.timeOf(view.step) < view.time ? 'after ' : '';
    update(find('#event'), [make('b', {}, clock(view.time)), `, ${when}${place}: `, ...what]);
    find('#slider', HTMLInputElement).valueAsNumber = view.step;
  }
}

new Viewer(await loadRun()).start();
