// The microphone and the speaker, as base64 of 16-bit samples.

import { bytesOf } from "./dom.js";

const RATE = 24000;
const MICROPHONE_ERRORS = {
  NotAllowedError: "The browser blocks the microphone. Allow it in this site's settings, then press Start.",
  NotFoundError: "No microphone was found. Connect one, then press Start.",
};
const UNREADABLE = "The microphone can't be opened. Close any other program that uses it, then press Start.";
const LOST = "The microphone was unplugged, or is no longer allowed. Connect it or allow it, then press Start.";

/** Both are closed when the signal aborts. `lost` rejects if the microphone goes before that. */
export async function openAudio(signal) {
  if (!navigator.mediaDevices) throw new Error("A browser offers the microphone only to localhost or over HTTPS.");
  const microphone = await navigator.mediaDevices
    .getUserMedia({ audio: { channelCount: 1, echoCancellation: true } })
    .catch(({ name }) => Promise.reject(new Error(MICROPHONE_ERRORS[name] ?? UNREADABLE)));
  const [track] = microphone.getTracks();
  if (signal.aborted) track.stop(); // the user pressed Stop, and then allowed it
  signal.throwIfAborted();
  signal.addEventListener("abort", () => track.stop());

  const context = new AudioContext({ sampleRate: RATE });
  signal.addEventListener("abort", () => context.close());
  await context.audioWorklet.addModule(new URL("talk-recorder.js", import.meta.url));
  signal.throwIfAborted();
  return {
    player: new Player(context),
    lost: new Promise((_, reject) => track.addEventListener("ended", () => reject(new Error(LOST)))),
    record(onPacket) {
      const recorder = new AudioWorkletNode(context, "recorder", { numberOfOutputs: 0 });
      recorder.port.onmessage = ({ data }) => onPacket(btoa(String.fromCharCode(...new Uint8Array(data.buffer))));
      context.createMediaStreamSource(microphone).connect(recorder);
    },
  };
}

class Player {
  #context;
  #playing = new Set();
  #itemId = null;
  #itemSeconds = 0;
  #endsAt = 0;

  constructor(context) {
    this.#context = context;
  }

  play(itemId, base64) {
    const samples = Float32Array.from(new Int16Array(bytesOf(base64).buffer), (sample) => sample / 32768);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => this.#playing.delete(source);
    const startsAt = Math.max(this.#endsAt, this.#context.currentTime);
    source.start(startsAt);
    this.#playing.add(source);
    this.#endsAt = startsAt + buffer.duration;
    this.#itemSeconds = (itemId === this.#itemId ? this.#itemSeconds : 0) + buffer.duration;
    this.#itemId = itemId;
  }

  /** Returns the item that was playing and how much of it was heard, or null if none was. */
  stop() {
    const unheard = this.#endsAt - this.#context.currentTime;
    for (const source of this.#playing) source.stop();
    this.#endsAt = 0;
    if (unheard <= 0) return null;
    return { itemId: this.#itemId, heardMs: Math.max(0, Math.floor((this.#itemSeconds - unheard) * 1000)) };
  }
}
