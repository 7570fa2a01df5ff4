# An 8B model on one 80 GB GPU. This path has not yet run on a GPU: see docs/gpu.md.
model: Qwen/Qwen3-8B
device: cuda
dtype: bfloat16
max_model_len: 16384
state_cache_mb: 8192
stream_window_mb: 256
max_buffered_mb: 8192
