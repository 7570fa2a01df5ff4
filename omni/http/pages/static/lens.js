// The page /lens: one run at a time, and the view of it that the user chooses.

import { byId, bytesOf, fill, say } from "./dom.js";
import * as attention from "./lens-attention.js";
import * as map from "./lens-map.js";
import { offerImage, readPhoto, showPatches } from "./lens-picture.js";
import { showDetails } from "./lens-selection.js";
import { Tokens } from "./lens-tokens.js";
import { ask, eventsOf, Latest, showError, startAndStop } from "./server.js";

const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const modelRequest = new Latest();
const viewRequest = new Latest();
let run = null; // the stream's heading, with the prompt, the photo, the tokens so far and the one to explain
let otherScroll = [0, 0]; // the map and the attention share a scroller, and this is the place of the hidden one

const view = () => byId("views").querySelector(":checked").value;
const selection = () => (view() === "attention" ? attention : map).selection;
const floatsIn = ({ data }) => new Float32Array(bytesOf(data).buffer);

function showScale() {
  [byId("low").textContent, byId("high").textContent] = view() === "attention" ? ["weight: 0", "1"] : map.scaleEnds();
  byId("scale").classList.toggle("signed", view() === "effects");
}

/** Whatever belongs to the last choice goes at once, and any reply that is still on its way for it. */
function layOut() {
  viewRequest.cancel();
  const scroller = byId("scroller");
  const scroll = [scroller.scrollLeft, scroller.scrollTop];
  const swapsGrids = byId("attention").hidden === (view() === "attention");
  for (const part of document.querySelectorAll("[data-views]")) {
    part.hidden = !part.dataset.views.split(" ").includes(view());
  }
  map.setView(view());
  attention.layOut(run && view() === "attention" ? run.tokens : []);
  if (swapsGrids) {
    scroller.scrollTo(...otherScroll);
    otherScroll = scroll;
  }
  say("", { where: "verdict" });
  showDetails();
  showScale();
}

function showView() {
  layOut();
  if (!run?.tokens.length) return;
  if (view() === "attention") viewRequest.run(showAttention, (error) => showError(error, "verdict"));
  else if (view() === "effects") viewRequest.run(explain, (error) => showError(error, "verdict"));
  else map.selection.choose();
}

/** The server refuses if its weights are no longer those of the run. */
function askAbout(path, tokens, fields, signal) {
  const token_ids = Array.from(tokens, ({ id }) => id);
  return ask(path, signal, { token_ids, system_fingerprint: run.system_fingerprint, ...fields });
}

async function showAttention(signal) {
  const block = Number(byId("block").value);
  fill(byId("head"), ["mean", ...Array.from({ length: run.heads[block] }, (_, head) => String(head))]);
  const head = byId("head").selectedIndex ? Number(byId("head").value) : null;
  say("Computing attention…", { where: "verdict" });
  const { weights } = await askAbout("lens/attention", run.tokens, { block, head }, signal);
  attention.show(`Block ${block}, ${head === null ? "mean of its heads" : `head ${head}`}`, floatsIn(weights));
  say("", { where: "verdict" });
}

/** Until the user picks one, the token is the reply's first, or else the prompt's last. */
async function explain(signal) {
  const { tokens, photo, prompt } = run;
  const firstGenerated = tokens.findIndex(({ generated }) => generated);
  const position = run.target ?? (firstGenerated < 0 ? tokens.length - 1 : firstGenerated);
  fill(byId("target"), Array.from(tokens, ({ name }, at) => `${at}:${name}`).slice(1));
  byId("target").selectedIndex = position - 1;
  map.showEffects(position, []);
  showScale();
  if (position < 1) return say("Run at least two tokens: nothing comes before the first.", { where: "verdict" });
  say("Computing gradients…", { where: "verdict" });
  const seen = photo && { image: photo.url, prompt };
  const { logprob, effects } = await askAbout("lens/attribution", tokens.slice(0, position + 1), seen, signal);
  map.showEffects(position, floatsIn(effects));
  showScale();
  const percent = Number((100 * Math.exp(logprob)).toPrecision(3));
  say(`The model gave “${tokens[position].name}” a probability of ${percent}%.`, { where: "verdict" });
}

function pickTarget(position) {
  if (view() !== "effects" || !(position > 0)) return;
  run.target = position;
  showView();
}

function showModel({ model, reads_images: readsImages = false }) {
  byId("model").textContent = model;
  offerImage(readsImages);
}

function clear() {
  [run, otherScroll] = [null, [0, 0]];
  map.reset(new Tokens(), []);
  attention.selection.reset();
  showPatches(null, null);
  fill(byId("target"), []);
  layOut();
}

function begin(heading, prompt, photo) {
  run = { heads: {}, media: [], ...heading, prompt, photo, tokens: new Tokens(), target: null };
  showModel(run);
  showPatches(photo, run.media[0]);
  fill(byId("block"), Object.keys(run.heads));
  byId("show-tokens").disabled = !run.has_tokens;
  byId("show-attention").disabled = !byId("block").length;
  if (byId("views").querySelector(":checked").disabled) byId("views").querySelector("input:enabled").checked = true;
  map.reset(run.tokens, run.layers);
  layOut();
}

async function stream(signal) {
  modelRequest.cancel();
  clear();
  byId("empty").hidden = true;
  say("Running…");
  const body = { prompt: byId("prompt").value, chat: byId("chat").checked, max_tokens: byId("tokens").valueAsNumber };
  const photo = await readPhoto();
  for await (const event of eventsOf("lens/stream", signal, { ...body, image: photo?.url })) {
    if (event.finish_reason) break;
    if (event.layers) begin(event, body.prompt, photo);
    else map.addColumn(run.tokens.add(event));
    showScale();
  }
  say(
    `${run.tokens.length} tokens by ${run.layers.length} layers.${run.has_tokens ? "" : " This server gives only norms."}`,
  );
}

/** Only before a run, whose numbers must stay under its own model's name. */
function askForModel(onError) {
  if (byId("empty").hidden) return;
  modelRequest.run(async (signal) => {
    showModel(await ask("lens/model", signal));
    say("");
  }, onError);
}

startAndStop(byId("form"), byId("run"), stream, (outcome) => {
  byId("empty").hidden = run !== null;
  const wouldAskAgain = view() === "attention" || view() === "effects";
  (outcome === "failed" && wouldAskAgain ? layOut : showView)();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) byId("form").requestSubmit();
});
// Without moving the focus, which is leaving the field.
byId("key").addEventListener("change", () => askForModel(({ message }) => say(message, { isError: true })));
for (const id of ["views", "head-choice"]) byId(id).addEventListener("change", showView);
byId("target").addEventListener("change", () => pickTarget(byId("target").selectedIndex + 1));
byId("map").tHead.addEventListener("click", ({ target }) => pickTarget(target.cellIndex - 1));
// On the whole page, since Stop leaves the focus on its button.
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") selection().unpin();
  if (event.key === "Enter" && !event.target.closest("form, #bar")) pickTarget(map.selection.place?.column);
  if (!(event.key in STEPS) || event.altKey || event.metaKey || event.target.matches("textarea, input, select")) return;
  if (selection().move(...STEPS[event.key])) event.preventDefault();
});
// After Back, the browser has by now put the fields as the user left them.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) return;
  layOut();
  offerImage();
  askForModel(showError);
});
