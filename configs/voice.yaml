# Speech in, speech out: python launch.py --config configs/voice.yaml
# Speak needs the extra `speech`, which installs piper-tts (GPL).
stages:
  - name: ears
    type: omni.pipeline.Transcribe
    options:
      model: openai/whisper-tiny
  - name: thinker
    type: omni.pipeline.Generate
    options:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      max_tokens: 512  # some minutes of speech, unless a request says otherwise
  - name: voice
    type: omni.pipeline.Speak
    options:
      voice: en_US-ljspeech-medium
