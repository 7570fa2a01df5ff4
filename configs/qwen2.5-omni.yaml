# Text, sound and images in; text and speech out. See docs/qwen3-omni.md.
stages:
  - name: thinker
    type: omni.pipeline.Generate
    env: {OMP_WAIT_POLICY: PASSIVE}  # the stages share the host's cores, so no idle thread may spin on one
    options:
      model: &model Qwen/Qwen2.5-Omni-7B
      capture: {layers: [0, final]}
      kv_cache_tokens: 32768
  - name: talker
    type: omni.qwen3_omni.stages.Talker
    env: {OMP_NUM_THREADS: 1}
    options:
      model: *model
  - name: vocoder
    type: omni.qwen3_omni.stages.Vocoder
    env: {OMP_NUM_THREADS: 1}
    options:
      model: *model
