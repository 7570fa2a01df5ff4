// The page /talk: one call at a time, over the Realtime protocol.

import { byId, say } from "./dom.js";
import { apiKey, ask, errorFrom, showError, startAndStop } from "./server.js";
import { openAudio } from "./talk-audio.js";
import * as transcript from "./talk-transcript.js";

const PATIENCE_MS = 15_000;
const POLL_MS = 3_000;
const SILENT = "The server has stopped answering. Check its log and your connection, then press Start.";

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function askInTime(path, signal) {
  return Promise.race([ask(path, signal), sleep(PATIENCE_MS).then(() => Promise.reject(new Error(SILENT)))]);
}

/** A socket can stay open for minutes after its server has gone quiet, and a page can't see its pings. */
async function watchServer(signal) {
  while (!signal.aborted) {
    await askInTime("health", signal);
    await sleep(POLL_MS);
  }
}

function openSocket(signal) {
  const key = encodeURIComponent(apiKey()).replaceAll("(", "%28").replaceAll(")", "%29");
  const url = new URL("v1/realtime", location.href.replace(/^http/, "ws"));
  const socket = new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${key}`] : ["realtime"]);
  signal.addEventListener("abort", () => socket.close());
  return socket;
}

class Call {
  #socket;
  #audio;
  #isTranscribed = false;
  #lastWords = null; // the error with which the server ends the session

  constructor(socket, audio) {
    this.#socket = socket;
    this.#audio = audio;
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
  }

  /** Throws the reason, once the server has closed the socket. */
  async closed(signal) {
    await new Promise((resolve) => this.#socket.addEventListener("close", resolve));
    if (!this.#lastWords) await askInTime("talk/check", signal); // it may be full, or have revoked the key
    throw new Error(`The conversation is over: ${this.#lastWords ?? "the connection was lost"}. Press Start.`);
  }

  #send(type, fields) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #begin(session) {
    byId("model").textContent = session.model;
    this.#isTranscribed = Boolean(session.audio.input.transcription);
    transcript.begin();
    this.#send("session.update", { session: { type: "realtime", instructions: byId("instructions").value } });
    this.#audio.record((audio) => this.#send("input_audio_buffer.append", { audio }));
    say("Listening.");
  }

  #interrupt() {
    const cut = this.#audio.player.stop();
    if (cut)
      this.#send("conversation.item.truncate", { item_id: cut.itemId, content_index: 0, audio_end_ms: cut.heardMs });
    say("Hearing you.");
  }

  #receive(event) {
    const { item, item_id: itemId } = event;
    const error = event.error ?? event.response?.status_details?.error;
    if (error?.code === "session_expired") this.#lastWords = error.message;
    else if (error) showError(errorFrom(error));

    switch (event.type) {
      case "session.created":
        return this.#begin(event.session);
      case "input_audio_buffer.speech_started":
        return this.#interrupt();
      case "input_audio_buffer.speech_stopped":
        return say("Listening.");
      case "conversation.item.added":
        return transcript.add(item.id, item.role, item.role === "user" && !this.#isTranscribed ? "(you spoke)" : "");
      case "conversation.item.input_audio_transcription.delta":
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        return transcript.write(itemId, event.delta);
      case "conversation.item.input_audio_transcription.completed":
      case "conversation.item.input_audio_transcription.failed":
        return transcript.finish(itemId);
      case "response.output_item.done":
        return transcript.finish(item.id);
      case "response.output_audio.delta":
        return this.#audio.player.play(itemId, event.delta);
      case "conversation.item.truncated":
        return this.#send("conversation.item.retrieve", { item_id: itemId });
      case "conversation.item.retrieved":
        return transcript.cut(item.id, item.content[0].transcript ?? "");
    }
  }
}

async function converse(signal) {
  byId("instructions").readOnly = true; // not disabled, which would take the focus from it
  say("Connecting.");
  await askInTime("talk/check", signal);
  const audio = await openAudio(signal);
  const call = new Call(openSocket(signal), audio);
  await Promise.race([call.closed(signal), audio.lost, watchServer(signal)]);
}

startAndStop(byId("form"), byId("start"), converse, () => {
  byId("instructions").readOnly = false;
  transcript.finishAll();
});
