"""Runs llama.cpp's converter many times in one process, which is the converter's own as it has its own `gguf`.

llama.cpp's source is on PYTHONPATH. Each item of the JSON input is a tokenizer's split, and the converter's arguments.
"""

import json
import sys

import convert_hf_to_gguf
from conversion.base import TextModel

for split, arguments in json.load(sys.stdin):
    TextModel.get_vocab_base_pre = lambda *_, split=split: split  # it knows only published tokenizers, by their hashes
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()
