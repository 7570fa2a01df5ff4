# Two nodes with eight GPUs each. Run the same command on both, with the first node's address, and RANK 0 or 1:
#   omni serve --config configs/sglang-2node.yaml \
#       --sglang-arg nnodes=2 --sglang-arg dist_init_addr=10.0.0.1:20000 --sglang-arg node_rank=RANK
# The flags replace the list below, which is the first node's. Clients connect to that node.
model: meta-llama/Llama-3.1-405B-Instruct
backend: sglang
tp: 16
sglang_arg: [nnodes=2, "dist_init_addr=10.0.0.1:20000", node_rank=0]
capture_layers: [0, 32, 63, 94, final]
max_model_len: 16384
max_num_seqs: 64
max_num_batched_tokens: 8192
# A request reserves its whole output, and a client may hold half of this.
# All five layers of a full context are 2.5 GB.
max_buffered_mb: 32768
