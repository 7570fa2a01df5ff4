# Lets monitors watch every request. Only holders of a key can use ZMQ: run `omni keygen keys` first.
model: HuggingFaceTB/SmolLM2-135M-Instruct
zmq_keys: keys
allow_watch: true
watch_stall_s: 5
