// The table of layers by tokens. Its cells show top tokens, norms or effects, and its first row is the last layer.

import { byId, element } from "./dom.js";
import { labelPatches, positionOfPatch } from "./lens-picture.js";
import { reveal, Selection, showDetails } from "./lens-selection.js";
import { Tokens } from "./lens-tokens.js";

const table = byId("map");
const rows = table.tBodies[0].rows;
const scroller = byId("scroller");
const NO_EFFECTS = { end: 0, values: [], largest: 0 };

let view = "tokens";
let tokens = new Tokens();
let effects = NO_EFFECTS; // `values` has a row for each layer, of the positions before `end`
let logNorms = { low: Infinity, high: -Infinity };
let followedTo = null; // where the page last scrolled the map to, or null once the user has taken over

const rounded = (norm) => (norm < 100 ? norm.toPrecision(3) : norm.toFixed(0));
const headingAt = (column) => table.tHead.rows[0].cells[column + 1];
const boxAt = ({ row, column }) => (column >= 0 ? rows[row]?.cells[column + 1] : undefined);
const cellAt = ({ row, column }) => tokens[column].cells.at(-1 - row);
const placesIn = (column) => Array.from(rows, (_, row) => ({ row, column }));

function effectAt({ row, column }) {
  return column < effects.end ? effects.values[(rows.length - 1 - row) * effects.end + column] : undefined;
}

/** With as many decimals as give the largest effect three digits. */
function signed(effect) {
  if (effect === undefined) return "";
  const digits = Math.abs(effect).toFixed(Math.min(7, Math.max(0, 2 - Math.floor(Math.log10(effects.largest)))));
  return Number(digits) ? `${effect < 0 ? "-" : "+"}${digits}` : "0";
}

function label(place) {
  if (view === "effects") return signed(effectAt(place));
  const { norm, top } = cellAt(place);
  return view === "norms" || !top.length ? rounded(norm) : tokens.nameOfGuess(top[0][0], place.column);
}

function relabel(start) {
  for (let column = start; column < tokens.length; column++) {
    headingAt(column).textContent = tokens[column].name;
    for (const place of placesIn(column)) boxAt(place).textContent = label(place);
  }
}

function describeGuesses({ row, column }, layer) {
  const { norm, top } = cellAt({ row, column });
  const shares = top.map(([token, share]) => [tokens.nameOfGuess(token, column, { withBytes: true }), share]);
  showDetails(`Layer ${layer}, after “${tokens[column].name}”`, `Position ${column}, norm ${rounded(norm)}`, shares);
}

function describeEffect({ row, column }, layer) {
  const strongest = Array.from(tokens, ({ name }, at) => [`${at}:${name}`, effectAt({ row, column: at })])
    .filter(([, effect]) => effect !== undefined)
    .sort(([, one], [, other]) => Math.abs(other) - Math.abs(one))
    .slice(0, 5);
  const own = signed(effectAt({ row, column }));
  showDetails(
    `Layer ${layer}, at “${tokens[column].name}”`,
    `Position ${column}${own && ` has ${own}`}.${strongest.length ? " This layer's strongest:" : ""}`,
    strongest.map(([name, effect]) => [name, Math.abs(effect) / effects.largest, signed(effect)]),
  );
}

export const selection = new Selection({
  area: table,
  start: () => ({ row: 0, column: tokens.length - 1 }),
  has: (place) => boxAt(place) !== undefined,
  show(place) {
    table.querySelector(".chosen")?.classList.remove("chosen");
    boxAt(place).classList.add("chosen");
    (view === "effects" ? describeEffect : describeGuesses)(place, rows[place.row].cells[0].textContent);
    labelPatches(rows[place.row], place.column, { isTinted: view === "effects" });
  },
  reveal(place) {
    followedTo = null;
    reveal(boxAt(place), headingAt(-1));
  },
});

/** The words at the two ends of the colours' scale. */
export function scaleEnds() {
  if (view === "effects") {
    const [low, high] = effects.largest ? [signed(-effects.largest), signed(effects.largest)] : ["", ""];
    return [`gradient × state, √ scale: ${low}`, high];
  }
  if (view !== "norms") return ["probability: 0", "1"];
  const [low, high] = [logNorms.low, logNorms.high].map((end) => (tokens.length ? rounded(Math.exp(end)) : ""));
  return [`norm, log scale: ${low}`, high];
}

export function reset(newTokens, layers) {
  [tokens, effects, followedTo] = [newTokens, NO_EFFECTS, 0];
  logNorms = { low: Infinity, high: -Infinity };
  selection.reset();
  table.tHead.replaceChildren();
  table.tBodies[0].replaceChildren();
  if (layers.length) table.tHead.insertRow().append(element("th", "layer"));
  for (const layer of layers)
    table.tBodies[0].insertRow(0).append(Object.assign(element("th", layer), { scope: "row" }));
  scroller.scrollTo(0, 0);
}

export function setView(name) {
  view = name;
  table.classList.toggle("norms", view === "norms");
  table.classList.toggle("effects", view === "effects");
  relabel(0);
}

/** Shows the newest token, and names the columns from `renamedFrom` again. */
export function addColumn(renamedFrom) {
  if (Math.abs(scroller.scrollLeft - followedTo) > 1) followedTo = null;
  const { generated, isPiece, cells } = tokens.at(-1);
  const heading = table.tHead.rows[0].appendChild(element("th"));
  heading.classList.toggle("generated", generated);
  heading.classList.toggle("piece", isPiece);
  for (const place of placesIn(tokens.length - 1)) {
    const { norm, top } = cellAt(place);
    const box = rows[place.row].insertCell();
    const logNorm = Math.log(Math.max(norm, 1e-6));
    box.style.setProperty("--probability", top[0]?.[1] ?? 0);
    box.style.setProperty("--log-norm", logNorm);
    box.classList.toggle("settled", top[0]?.[0] === cells.at(-1).top[0]?.[0]);
    logNorms = { low: Math.min(logNorms.low, logNorm), high: Math.max(logNorms.high, logNorm) };
  }
  table.style.setProperty("--low", logNorms.low);
  table.style.setProperty("--high", logNorms.high);
  relabel(renamedFrom);
  if (generated && followedTo !== null) {
    scroller.scrollLeft = table.scrollWidth;
    followedTo = scroller.scrollLeft;
  }
}

/** The effects on the token at `end`. `values` is empty while they are unknown. */
export function showEffects(end, values) {
  effects = { end, values, largest: values.reduce((largest, effect) => Math.max(largest, Math.abs(effect)), 0) };
  let strongest;
  tokens.forEach((_, column) => {
    headingAt(column).classList.toggle("target", column === end);
    for (const place of placesIn(column)) {
      const [box, effect] = [boxAt(place), effectAt(place)];
      box.style.setProperty("--strength", Math.sqrt(Math.abs(effect) / effects.largest) || 0);
      box.classList.toggle("against", effect < 0);
      if (Math.abs(effect) === effects.largest) strongest = place;
    }
  });
  relabel(0);
  if (strongest && !selection.isPinned) {
    scroller.scrollLeft = headingAt(end).offsetLeft + headingAt(end).offsetWidth - scroller.clientWidth;
  }
  selection.choose(selection.isPinned ? undefined : strongest);
}

selection.follow(table, ({ target }) =>
  target.matches("td") ? { row: target.parentElement.sectionRowIndex, column: target.cellIndex - 1 } : null,
);
selection.follow(
  byId("patches"),
  ({ target }) => ({ row: selection.place?.row ?? 0, column: positionOfPatch(target) }),
  () => scroller.scrollTo({ left: boxAt(selection.place).offsetLeft - scroller.clientWidth / 2 }),
);
for (const type of ["wheel", "touchmove"]) {
  scroller.addEventListener(
    type,
    () => {
      followedTo = null;
    },
    { passive: true },
  );
}
