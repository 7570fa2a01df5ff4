# Text, sound and images in; text and speech out. See docs/qwen3-omni.md.
stages:
  - name: thinker
    type: omni.pipeline.Generate
    env: {OMP_WAIT_POLICY: PASSIVE}  # the stages share the host's cores, so no idle thread may spin on one
    options:
      model: &model Qwen/Qwen3-Omni-30B-A3B-Instruct
      capture: {layers: [0, 24]}    # the embeddings, and the checkpoint's accept_hidden_layer
      gpu_memory_utilization: 0.85  # the rest is for the two stages below
  - name: talker
    type: omni.qwen3_omni.stages.Talker
    env: {OMP_NUM_THREADS: 1}
    options:
      model: *model
      voice: {speaker: ethan}
  - name: vocoder
    type: omni.qwen3_omni.stages.Vocoder
    env: {OMP_NUM_THREADS: 1}
    options:
      model: *model
