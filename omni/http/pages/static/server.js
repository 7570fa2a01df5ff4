// What the pages share: the key, errors in plain words, and requests in flight.

import { byId, say } from "./dom.js";

const NO_SERVER =
  "The server has stopped, failed or is still starting. Check its log, start it again if need be, then try again.";

export const apiKey = () => byId("key").value.trim();

export class KeyError extends Error {}

/** From one of the server's error objects, or from none. A server's own failure names things that only its operator knows. */
export function errorFrom(error) {
  if (!error || error.type === "server_error") return new Error(NO_SERVER);
  if (error.code === "invalid_api_key") {
    return new KeyError(apiKey() ? "That API key is wrong." : "This server needs its API key.");
  }
  return new Error(error.type === "rate_limit_error" ? `The server is full: ${error.message}` : error.message);
}

export function showError(error, where = "status") {
  say(error.message, { where, isError: true });
  if (error instanceof KeyError) {
    byId("key-field").hidden = false;
    byId("key").focus();
    byId("key").select();
  }
}

const noReply = () => Promise.reject(errorFrom(null));

async function send(path, signal, body) {
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey())); // a header holds bytes
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    signal,
  }).catch(noReply);
  if (!response.ok) throw errorFrom((await response.json().catch(noReply)).error);
  return response;
}

/** A GET, or with a body a POST. Once the signal is aborted, it never returns. */
export async function ask(path, signal, body) {
  const reply = await (await send(path, signal, body)).json().catch(noReply);
  signal.throwIfAborted();
  return reply;
}

/** The server-sent events of a POST. The caller leaves at the last one, so the stream's end is an error. */
export async function* eventsOf(path, signal, body) {
  const reader = (await send(path, signal, body)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(noReply);
    if (done) throw errorFrom(null);
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line.slice("data: ".length)))) {
      signal.throwIfAborted();
      if (event.error) throw errorFrom(event.error);
      yield event;
    }
  }
}

/** Work of one kind, of which only the newest may finish. */
export class Latest {
  #controller = null;

  get isRunning() {
    return this.#controller !== null;
  }

  cancel() {
    this.#controller?.abort();
    this.#controller = null;
  }

  /**
   * Resolves to "done", "failed" or "cancelled". `work` gets a signal that aborts however it ends, so it can tie what
   * it holds to that. Cancelling doesn't wait for it: it may be waiting for the user to allow the microphone.
   */
  async run(work, onError = showError) {
    this.cancel();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    try {
      await Promise.race([work(signal), new Promise((_, reject) => signal.addEventListener("abort", reject))]);
      return "done";
    } catch (error) {
      if (signal.aborted) return "cancelled";
      onError(error);
      return "failed";
    } finally {
      if (!signal.aborted) this.cancel();
    }
  }
}

/** The form's one button starts `work`, and then stops it. `after` gets how it ended. */
export function startAndStop(form, button, work, after) {
  const latest = new Latest();
  const idleLabel = button.textContent;

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (latest.isRunning) return;
    Object.assign(button, { textContent: "Stop", type: "button" }); // so that Enter in a field doesn't press it
    const outcome = await latest.run(work);
    Object.assign(button, { textContent: idleLabel, type: "submit" });
    if (outcome === "cancelled") say("Stopped.");
    after(outcome);
  });
  // A double click or a held key is one press, though the button changes its meaning halfway.
  button.addEventListener("click", (event) => {
    if (event.detail > 1 || latest.isRunning) event.preventDefault();
    if (event.detail <= 1) latest.cancel();
  });
  form.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  addEventListener("pagehide", () => latest.cancel());
}
