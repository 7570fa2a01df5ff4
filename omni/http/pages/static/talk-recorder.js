// Runs on the browser's audio thread, and posts the microphone's samples in packets.

const PACKET_SAMPLES = 768; // 32 ms, which is one frame of the voice detector

class Recorder extends AudioWorkletProcessor {
  #packet = new Int16Array(PACKET_SAMPLES);
  #length = 0;

  process([[samples = []]]) {
    for (const sample of samples) {
      this.#packet[this.#length++] = Math.max(-1, Math.min(1, sample)) * 32767;
      if (this.#length === PACKET_SAMPLES) {
        this.port.postMessage(this.#packet);
        this.#length = 0;
      }
    }
    return true;
  }
}

registerProcessor("recorder", Recorder);
