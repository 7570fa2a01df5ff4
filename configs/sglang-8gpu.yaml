# One node with eight GPUs:  omni serve --config configs/sglang-8gpu.yaml
model: meta-llama/Llama-3.3-70B-Instruct
backend: sglang
tp: 8
capture_layers: [0, 20, 40, 60, final]
max_model_len: 32768
max_num_seqs: 128
max_num_batched_tokens: 8192
# A request reserves its whole output, and a client may hold half of this.
# All five layers of a full context are 2.5 GB.
max_buffered_mb: 32768
