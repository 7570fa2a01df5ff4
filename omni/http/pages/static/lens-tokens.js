// The tokens of a run, and readable names for them and for the layers' guesses.

const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
const hex = (bytes) => bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
const REACH = 3; // a character has at most four bytes, so three tokens on each side hold all of it

/** Names one of several tokens in a row. A character that it shares with its neighbours is marked, as in é[1/2]. */
function nameAmong(spellings, index) {
  const bytes = spellings.flat();
  const owners = spellings.flatMap((spelling, owner) => spelling.map(() => owner));
  let name = "";
  for (let start = 0, end; start < bytes.length; start = end) {
    const length = bytes[start] < 0x80 ? 1 : bytes[start] < 0xe0 ? 2 : bytes[start] < 0xf0 ? 3 : 4;
    for (end = start + 1; end < start + length && bytes[end] >> 6 === 2; ) end++;
    const sharers = [...new Set(owners.slice(start, end))];
    if (!sharers.includes(index)) continue;
    const character = new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes.slice(start, end)));
    if (character.includes("\ufffd")) name += name.endsWith("[part]") ? "" : "[part]";
    else name += sharers.length > 1 ? `${character}[${sharers.indexOf(index) + 1}/${sharers.length}]` : character;
  }
  return visible(name);
}

export class Tokens extends Array {
  /** Adds a column of the stream. Returns the first position whose names may have changed with it. */
  add({ token, token_id: id, generated, cells, pieces: spelled = {} }) {
    const pieces = new Map(Object.entries(spelled));
    const bytes = pieces.get(token) ?? [...new TextEncoder().encode(token)];
    this.push({ token, id, generated, cells, pieces, bytes, isPiece: pieces.has(token), name: visible(token) });
    // A character is known only once its last piece has come.
    const start = Math.max(0, this.length - 1 - (pieces.has(token) ? REACH + 1 : 0));
    for (let at = start; at < this.length; at++) {
      if (this[at].isPiece) this[at].name = nameAmong(this.#spellings(at - REACH, at + REACH + 1), Math.min(REACH, at));
    }
    return start;
  }

  /** Of a token that might follow this position. Only their bytes tell unfinished pieces apart. */
  nameOfGuess(token, position, { withBytes = false } = {}) {
    const bytes = this[position].pieces.get(token);
    if (!bytes) return visible(token);
    const [before, next] = [this.#spellings(position + 1 - REACH, position + 1), this[position + 1]];
    const name = token === next?.token ? next.name : nameAmong([...before, bytes], before.length);
    return withBytes && name.includes("[part]") ? `${name} ${hex(bytes)}` : name;
  }

  #spellings(start, end) {
    return this.slice(Math.max(0, start), end).map(({ bytes }) => bytes);
  }
}
