// Joins the parts of the page to each other, to the keyboard and to the address.
import { detailsOf } from './details.js';
import { clock, counted, find, make, thousands, update } from './dom.js';
import { actText, jobAddress, jobLink } from './labels.js';
import { Overview } from './overview.js';
import { FoldedTree } from './rows.js';
import { JobSearch, READY, stateWords } from './search.js';
import { HAS_ADDRESS, Trail } from './trail.js';
import { loadRun, NONE } from './run.js';
import { actsOf, summaryOf } from './summary.js';
import { Timeline } from './timeline.js';
import { View } from './view.js';

/**
 * @import { Filter } from './search.js'
 * @import { RunIndex } from './run.js'
 */

const ZOOM_STEP = 2;
const PAN_STEP = 0.25;

class Viewer {
  /** @param {RunIndex} run */
  constructor(run) {
    this.run = run;
    this.view = new View(run, () => this.#draw());
    this.tree = new FoldedTree(run);
    this.search = new JobSearch(run);
    this.overview = new Overview(this.view, this.#listState);
    this.timeline = new Timeline(this.view, {
      choose: (job) => this.#choose(job),
      refold: () => this.#list(true),
      isStoryBeside: () => this.#isStoryBeside(),
    });
    this.inputs = {
      text: find('#search', HTMLInputElement),
      state: find('#state', HTMLSelectElement),
      queue: find('#queue', HTMLSelectElement),
      order: find('#order', HTMLSelectElement),
    };
    this.inSpan = find('#in-span', HTMLInputElement);
    this.listedFor = ''; // the span and the cursor that the list was last made for
    this.cameBySlash = false; // whether `/` put the focus in the search box
    /** @type {{jobs: number[], what: string} | undefined} Jobs that a link asked to list. */
    this.scope = undefined;
    this.trail = new Trail({
      save: () => this.#place(),
      restore: (place) => this.#restore(place),
      follow: () => this.#followAddress(),
    });
  }

  /** @param {number[]} jobs @param {string} what */
  #listOnly = (jobs, what) => {
    this.trail.leave();
    this.#clearFilters();
    this.scope = { jobs, what };
    this.#list();
    this.#goToTimeline();
  };

  /** Lists the jobs that are in a state at a time. @param {string} word @param {number} time */
  #listState = (word, time, keepsQueue = true) => {
    const { state, queue } = this.inputs;
    const chosenQueue = keepsQueue ? queue.value : '';
    this.trail.leave();
    this.#clearFilters();
    this.view.goToTime(time);
    queue.value = chosenQueue;
    state.value = word;
    if (word === READY && !state.value) state.value = 'waiting'; // no job has a priority
    this.#list();
    this.#goToTimeline();
  };

  start() {
    const { endTime } = this.run.tables;
    const listAtEnd = (/** @type {string} */ word) => this.#listState(word, endTime, false);
    find('#summary').append(...summaryOf(this.run, this.#listOnly, listAtEnd));
    find('#acts').append(...actsOf(this.view));
    this.#setUpControls();
    find('main').hidden = false;
    this.#list();
    this.#repaint();
    this.#followAddress();
    addEventListener('resize', () => this.#repaint());
    matchMedia('(prefers-color-scheme: dark)').addEventListener('change', () => this.#repaint());
    // A scroll bar, or a notebook's panel, can change the width without a resize of the window.
    new ResizeObserver(() => requestAnimationFrame(() => this.#repaint())).observe(find('header'));
  }

  #setUpControls() {
    const { run, view, inputs } = this;
    for (const word of stateWords(run)) inputs.state.add(new Option(word, word));
    for (const queue of [...this.search.queues.keys()].sort()) {
      inputs.queue.add(new Option(queue, queue));
    }
    inputs.text.addEventListener('input', () => this.#list());
    inputs.text.addEventListener('blur', () => {
      this.cameBySlash = false;
    });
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
      ['', ['/'], () => this.#goToSearch()],
    ];
    for (const [button, , action] of commands) {
      if (button) find(button).addEventListener('click', action);
    }
    addEventListener('keydown', (event) => {
      const isTyping = Object.values(inputs).some((input) => input === event.target);
      const command = commands.find(([, keys]) => keys.includes(event.key.toLowerCase()));
      // After `/`, Tab jumps from the search box to the rows. Otherwise it visits the filters.
      const isTabOnward = event.key === 'Tab' && !event.shiftKey && this.cameBySlash;
      const leavesSearch = isTabOnward || ['Enter', 'ArrowDown'].includes(event.key);
      if (event.target === inputs.text && leavesSearch) {
        this.timeline.element.focus();
      } else if (event.key === 'Escape') {
        if (!isTyping) this.#close();
        this.#goToTimeline();
      } else if (command && !isTyping && !event.ctrlKey && !event.metaKey && !event.altKey) {
        command[2]();
      } else return;
      event.preventDefault();
    });
    addEventListener('click', (event) => {
      const job = /** @type {Element} */ (event.target).closest?.('a')?.dataset.job;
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
    this.listedFor = this.#whatTheListFollows();
    const isFiltered = Object.values(filter).some(Boolean);
    const rows = isFiltered ? this.search.rows(filter, view.changeCount()) : this.tree.rows();
    const total = scope
      ? `${thousands(scope.jobs.length)} ${scope.what}`
      : counted(run.all.length, 'job');
    const when = filter.state && view.step < view.eventCount ? ` at ${clock(view.time)}` : '';
    find('#found').textContent = isFiltered
      ? `${thousands(rows.length)} of ${total}${when}`
      : total;
    find('#nothing').hidden = rows.length > 0;
    find('#nothing').textContent = isFiltered ? `No job fits${when}.` : 'This run has no jobs.';
    find('#clear', HTMLButtonElement).disabled = !isFiltered;
    const queue = this.search.queues.get(filter.queue);
    if (queue !== this.overview.queue) {
      this.overview.queue = queue;
      this.overview.paint();
    }
    this.timeline.order = filter.order;
    this.timeline.list(rows, inPlace);
  }

  /** The parts of the view that the filters depend on, as a text to compare. */
  #whatTheListFollows() {
    const { from, to, step, time } = this.view;
    return `${this.inSpan.checked && [from, to]} ${this.inputs.state.value && [step, time]}`;
  }

  /** Returns the state of the page that the browser's Back button restores. */
  #place() {
    const { from, to, step, time, chosen } = this.view;
    return {
      view: { from, to, step, time, chosen },
      values: Object.values(this.inputs).map((input) => input.value),
      inSpan: this.inSpan.checked,
      scope: this.scope,
      offset: this.timeline.offset,
    };
  }

  /**
   * @param {{view: object, values: string[], inSpan: boolean, scope: Viewer['scope'],
   *   offset: number}} place
   */
  #restore({ view, values, inSpan, scope, offset }) {
    Object.assign(this.view, view);
    Object.values(this.inputs).forEach((input, index) => {
      input.value = values[index];
    });
    this.inSpan.checked = inSpan;
    this.scope = scope;
    this.#list();
    this.timeline.layOut(offset);
    this.#writeStory();
    this.#draw();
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
    this.#writeStory();
  }

  #goToSearch() {
    this.inputs.text.focus();
    this.cameBySlash = true;
  }

  #goToTimeline() {
    find('#jobs-heading').scrollIntoView();
    this.timeline.element.focus({ preventScroll: true });
  }

  /** @param {number} job @param {boolean} byLink the reader has not seen the job's row yet */
  #choose(job, byLink = false) {
    if (byLink || job !== this.view.chosen) this.trail.leave(jobAddress(this.run, job));
    this.#open(job, byLink);
  }

  #close() {
    if (this.view.chosen !== NONE) this.trail.leave('');
    this.#open(NONE, false);
  }

  /** @param {number} job @param {boolean} byLink */
  #open(job, byLink) {
    const { view, run } = this;
    view.chosen = job;
    // Moving the cursor would change what a filter by state lists, so it then stays where it is.
    if (job !== NONE && byLink) view.fit(run.flowOf(job), !this.inputs.state.value);
    if (job !== NONE && !this.timeline.goTo(job)) {
      this.tree.reveal(job);
      this.#list(true);
      this.timeline.goTo(job);
    }
    this.#writeStory();
    this.#draw();
    if (job === NONE) return;
    const [details, isBeside] = [find('#details'), this.#isStoryBeside()];
    if (byLink && isBeside) find('#jobs-heading').scrollIntoView();
    details.scrollIntoView({ block: 'nearest' });
    if (byLink || !isBeside) details.focus({ preventScroll: true });
  }

  #writeStory() {
    const isListed = this.timeline.rows.some((row) => row.job === this.view.chosen && !row.group);
    const close = () => {
      this.#close();
      this.#goToTimeline();
    };
    const showInTree = isListed ? undefined : () => this.#showTree();
    const page = { list: this.#listOnly, close, showInTree, hasAddress: HAS_ADDRESS };
    find('#details').replaceChildren(...detailsOf(this.view, page));
    find('#details').scrollTop = 0;
  }

  /** @returns {boolean} */
  #isStoryBeside() {
    return find('#details').offsetTop === this.timeline.element.offsetTop;
  }

  #followAddress() {
    const reference = /^#job=(.*)/s.exec(location.hash)?.[1];
    // URLSearchParams tolerates an id with a bare `%`, on which decodeURIComponent would throw.
    const decoded = new URLSearchParams(`job=${reference?.replace(/[+&]/g, encodeURIComponent)}`);
    const wanted = decoded.get('job') ?? '';
    const jobs = reference === undefined ? [] : this.search.referred(wanted);
    if (jobs.length > 1) {
      this.#clearFilters();
      this.scope = { jobs, what: 'jobs that the link names' };
      this.#list();
    }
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
    if (this.listedFor !== this.#whatTheListFollows()) this.#list(true);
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
