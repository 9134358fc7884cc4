// Makes the browser's Back and Forward restore what the reader was looking at.

// In a notebook the page has no address of its own, and the history is the notebook's.
export const HAS_ADDRESS = location.protocol !== 'about:';

/** @template Place */
export class Trail {
  /**
   * @param {object} page
   * @param {() => Place} page.save describes what is shown now
   * @param {(place: Place) => void} page.restore
   * @param {() => void} page.follow shows what the address names, for an entry that is new
   */
  constructor(page) {
    this.page = page;
    /** @type {Map<string, Place>} By the id of each entry of the history that has been left. */
    this.places = new Map();
    this.entries = 0;
    this.entry = '';
    if (!HAS_ADDRESS) return;
    history.replaceState(this.#newEntry(), '');
    addEventListener('popstate', ({ state }) => {
      this.places.set(this.entry, page.save());
      const place = this.places.get(state);
      if (place) {
        this.entry = state;
        page.restore(place);
      } else {
        history.replaceState(this.#newEntry(), '');
        page.follow();
      }
    });
  }

  /** Starts a new entry. Call it before the page changes. @param {string} hash */
  leave(hash = location.hash) {
    if (!HAS_ADDRESS) return;
    this.places.set(this.entry, this.page.save());
    history.pushState(this.#newEntry(), '', hash || location.href.replace(/#.*/s, ''));
  }

  /** The history outlives a reload, so an id includes the time at which the page was loaded. */
  #newEntry() {
    this.entry = `${performance.timeOrigin} ${this.entries++}`;
    return this.entry;
  }
}
