// Users' text and tokens only ever reach a page as textContent.

export const byId = (id) => document.getElementById(id);

export function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

/** Gives a select these options, and keeps its choice if that is among them. */
export function fill(select, names) {
  const before = select.value;
  select.replaceChildren(...names.map((name) => element("option", name)));
  if (names.includes(before)) select.value = before;
}

export function say(text, { where = "status", isError = false } = {}) {
  byId(where).textContent = text;
  byId(where).classList.toggle("error", isError);
}

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
