// One head's attention weights: a row for each token that looks, and a column for each that it looks at.

import { byId, element } from "./dom.js";
import { percent, reveal, Selection, showDetails } from "./lens-selection.js";

const area = byId("attention");
const canvas = byId("pattern");
const mark = byId("mark");
let [tokens, cellPx] = [[], 0];
let pattern = null; // its `title` and `weights`, which always come and go together

const weightAt = (row, column) => pattern.weights[row * tokens.length + column];

function strongestFrom(row) {
  return tokens
    .map(({ name }, column) => [`${column}:${name}`, weightAt(row, column)])
    .filter(([, weight]) => weight)
    .sort(([, one], [, other]) => other - one)
    .slice(0, 5);
}

export const selection = new Selection({
  area,
  start: () => ({ row: tokens.length - 1, column: 0 }),
  has: ({ row, column }) => pattern !== null && row in tokens && column in tokens,
  show({ row, column }) {
    for (const name of area.querySelectorAll(".chosen")) name.classList.remove("chosen");
    byId("queries").children[row].classList.add("chosen");
    byId("keys").children[column].classList.add("chosen");
    mark.style.setProperty("--row", row);
    mark.style.setProperty("--column", column);
    mark.hidden = false;
    const [from, to] = [row, column].map((at) => `${at}:${tokens[at].name}`);
    const about = `“${from}” gives “${to}” ${percent(weightAt(row, column))}. It looks most at:`;
    showDetails(pattern.title, about, strongestFrom(row));
  },
  reveal: () => reveal(mark, byId("corner")),
});

/** Lays out an empty grid. The selection and the scrolling stay, so that heads can be compared. */
export function layOut(newTokens) {
  [tokens, pattern] = [Array.from(newTokens), null];
  cellPx = Math.max(8, Math.min(26, Math.floor(4096 / tokens.length)));
  area.style.setProperty("--cell", `${cellPx}px`);
  area.style.setProperty("--count", tokens.length);
  const nameOf = ({ name, generated }) =>
    Object.assign(element("div", name), { className: generated ? "name generated" : "name" });
  for (const side of ["queries", "keys"]) byId(side).replaceChildren(...tokens.map(nameOf));
  Object.assign(canvas, { width: tokens.length, height: tokens.length });
  mark.hidden = true;
}

export function show(title, weights) {
  pattern = { title, weights };
  const pen = canvas.getContext("2d");
  weights.forEach((weight, index) => {
    const [row, column] = [Math.floor(index / tokens.length), index % tokens.length];
    if (!weight && column > row) return;
    pen.fillStyle = `oklch(${0.985 - 0.265 * weight} ${0.005 + 0.125 * weight} 255)`;
    pen.fillRect(column, row, 1, 1);
  });
  selection.choose();
}

selection.follow(canvas, ({ offsetX, offsetY }) => ({
  row: Math.floor(offsetY / cellPx),
  column: Math.floor(offsetX / cellPx),
}));
