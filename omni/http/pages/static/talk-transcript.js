// What has been said, as a bubble for each item. It outlasts the call.

import { byId, element } from "./dom.js";

const log = byId("log");
const bubbles = new Map();
let followedTo = 0; // where the page last scrolled the log to

/** The log follows a change only if the user hasn't scrolled up. */
function following(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  const isFollowing = isAtEnd || Math.abs(log.scrollTop - followedTo) < 2; // the end moves when the log is resized
  change();
  if (isFollowing) log.scrollTop = log.scrollHeight;
  followedTo = isFollowing ? log.scrollTop : Infinity;
}

export function begin() {
  bubbles.clear();
  if (!log.lastElementChild?.matches("div")) return;
  following(() => log.append(element("p", "A new conversation. The model doesn't know what is above.")));
}

/** It has its place from now, though its words come later. */
export function add(itemId, role, text = "") {
  bubbles.set(itemId, Object.assign(element("div", text), { className: role }));
  following(() => log.append(bubbles.get(itemId)));
}

export function write(itemId, text) {
  following(() => bubbles.get(itemId)?.append(text));
}

/** No more words will come for it. */
export function finish(itemId) {
  if (bubbles.get(itemId)?.textContent.trim()) return;
  bubbles.get(itemId)?.remove();
  bubbles.delete(itemId);
}

export function finishAll() {
  for (const itemId of bubbles.keys()) finish(itemId);
}

export function cut(itemId, heardText) {
  following(() => {
    bubbles.get(itemId)?.replaceChildren(heardText);
    bubbles.get(itemId)?.classList.add("cut");
  });
  finish(itemId);
}
