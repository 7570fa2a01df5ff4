// The chosen cell of a grid, and the panel that describes it.

import { byId, element } from "./dom.js";

export const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

/** Each share is a name, the length of its bar from 0 to 1, and perhaps a text to show in place of that. */
export function showDetails(where = "Point at a cell", about = "or move with the arrow keys.", shares = []) {
  byId("where").textContent = where;
  byId("about").textContent = about;
  byId("top").replaceChildren(
    ...shares.map(([name, fraction, text]) => {
      const item = element("li");
      item.style.setProperty("--share", percent(fraction));
      item.append(element("span", name), element("span", text ?? percent(fraction)));
      return item;
    }),
  );
}

/** Scrolls a cell clear of the names, whose `corner` stays put, and of the details where they lie over the grid. */
export function reveal(box, corner) {
  const isCovered = getComputedStyle(byId("details")).position === "sticky";
  byId("scroller").style.scrollPadding = `${corner.offsetHeight}px 0 0 ${corner.offsetWidth}px`;
  document.documentElement.style.scrollPaddingBottom = isCovered ? `${byId("details").offsetHeight}px` : 0;
  box.scrollIntoView({ block: "nearest", inline: "nearest" });
}

/** A place is `{row, column}`. The grid has an `area`, a `start`, and `has`, `show` and `reveal` for a place. */
export class Selection {
  place = null;
  #grid;

  constructor(grid) {
    this.#grid = grid;
  }

  get isPinned() {
    return this.#grid.area.classList.contains("pinned");
  }

  unpin() {
    this.#grid.area.classList.remove("pinned");
  }

  reset() {
    this.place = null;
    this.unpin();
  }

  choose(place = this.place ?? this.#grid.start()) {
    if (!(place && this.#grid.has(place))) return false;
    this.place = place;
    this.#grid.show(place);
    return true;
  }

  move(down, right) {
    this.choose(this.place ? { row: this.place.row + down, column: this.place.column + right } : undefined);
    const isShown = this.place !== null && this.#grid.has(this.place);
    if (isShown) this.#pin();
    return isShown;
  }

  /** `locate` gives the place that an event is on, or null. A finger selects only by a tap. */
  follow(area, locate, onChosen = () => {}) {
    area.addEventListener("pointermove", (event) => {
      if (event.pointerType === "mouse" && !this.isPinned && this.choose(locate(event))) onChosen();
    });
    area.addEventListener("click", (event) => {
      const before = this.place;
      if (!this.choose(locate(event))) return;
      if (this.isPinned && before.row === this.place.row && before.column === this.place.column) this.unpin();
      else this.#pin();
    });
  }

  #pin() {
    this.#grid.area.classList.add("pinned");
    this.#grid.reveal(this.place);
  }
}
