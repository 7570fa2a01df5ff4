"""llama.cpp's files, each of which is a whole checkpoint: a config, a tokenizer and tensors."""

TENSOR_INDEX = "gguf_tensors.json"  # in the folder that describes a file: where each tensor lies
