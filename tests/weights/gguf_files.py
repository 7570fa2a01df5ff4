"""Writes small GGUF files with the `gguf` package's writer and its names for tensors."""

import gguf
import numpy as np
from safetensors.numpy import load_file
from transformers import AutoConfig
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.tiny_models import CHAT_TEMPLATE, EOS_TOKEN_ID, SPECIAL_TOKENS

NORMAL, CONTROL, USER_DEFINED = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED
BYTES = [bytes_to_unicode()[byte] for byte in range(256)]


def as_bytes(text):
    return "".join(BYTES[byte] for byte in text.encode())


def tokenizer_keys(types, **keys):
    """`types` maps each token to its type."""
    keys |= {"tokens": list(types), "token_type": [int(each) for each in types.values()]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level_keys(merges=(("z", "q"),), others=(), **keys):
    pairs = [(as_bytes(left), as_bytes(right)) for left, right in merges]
    types = dict.fromkeys([*BYTES, *map("".join, pairs)], NORMAL) | dict(others)
    return tokenizer_keys(types, **{"model": "gpt2", "pre": "gpt-2", "merges": list(map(" ".join, pairs))} | keys)


# The tiny models' own tokens. llama.cpp needs one merge, which takes the place of a byte that UTF-8 never has.
TINY_TOKENIZER = tokenizer_keys(
    dict.fromkeys([*BYTES[:255], "zq"], NORMAL) | dict.fromkeys(SPECIAL_TOKENS, CONTROL),
    model="gpt2",
    pre="gpt-2",
    merges=["z q"],
    eos_token_id=EOS_TOKEN_ID,
) | {"tokenizer.chat_template": CHAT_TEMPLATE}


def write_gguf(folder, path, keys=(), tensors=(), tokenizer=TINY_TOKENIZER, **writer_options):
    """The model in `folder`, with RoPE's scaling left to `keys`. A key or tensor that is None is left out."""
    config = AutoConfig.from_pretrained(folder)
    kind, head_dim = config.model_type, getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    writer = gguf.GGUFWriter(path, kind, **writer_options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for key, value in (tokenizer | dict(keys)).items():
        if value is not None:
            stored_as = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key.format(arch=kind), value, stored_as)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    arrays = {}
    for name, array in load_file(folder / "model.safetensors").items():
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):  # llama.cpp's RoPE turns neighbours
            array = array.reshape(-1, 2, head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        elif "embed_tokens" in name or "lm_head" in name:
            array = np.resize(array, (len(tokenizer["tokenizer.ggml.tokens"]), array.shape[1]))
        arrays[names.get_name(name, try_suffixes=(".weight", ".bias"))] = array
    for name, array in (arrays | dict(tensors)).items():
        if array is not None:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
