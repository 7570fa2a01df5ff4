# A small chat model on whatever device is here. Keys are the flags of `omni serve`, with underscores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
zmq: tcp://127.0.0.1:5555
port: 8000
