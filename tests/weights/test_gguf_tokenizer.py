"""A GGUF file's tokenizer. The expected tokens are those that llama.cpp gives for the same files.

`benchmarks gguf-tokenizers` runs llama.cpp's own tests, on real vocabularies.
"""

import gguf
import pytest

from omni import LaunchError
from omni.checkpoint import Checkpoint
from omni.tokenizer.pretrained import PretrainedTokenizer
from tests.tiny_models import CHAT_TEMPLATE, save_tiny_model
from tests.weights.gguf_files import (
    CONTROL,
    NORMAL,
    USER_DEFINED,
    as_bytes,
    byte_level_keys,
    tokenizer_keys,
    write_gguf,
)

DEEPSEEK_BOS, DEEPSEEK_USER = "<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cUser\uff5c>"
DEEPSEEK_EOS = "<\uff5cend▁of▁sentence\uff5c>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A Qwen2, since transformers would put its own tokenizer in the place of that type's."""
    return save_tiny_model("qwen2", tmp_path_factory.mktemp("qwen2"), num_hidden_layers=1)


@pytest.fixture
def tokenizer_of(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")

    def load(keys):
        path = write_gguf(model, tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf", tokenizer=keys)
        return PretrainedTokenizer(Checkpoint.open(path))

    return load


def tokens(tokenizer, text, add_special_tokens=False):
    return tokenizer.auto.convert_ids_to_tokens(tokenizer.encode(text, add_special_tokens))


def sentencepiece_keys(scores=None, others=(), **keys):
    """The token "bc" has a later id than "ab", and a better score."""
    scores = scores or {"ab": -5.0, "bc": -1.0, "▁a": -9.0, "▁▁": -99.0, "▁▁▁": -99.0, "▁▁▁▁": -99.0}
    types = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    types |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    types |= dict.fromkeys([*scores, *"▁abc"], NORMAL) | dict(others)
    return tokenizer_keys(types, model="llama", scores=[scores.get(each, 0.0) for each in types], **keys)


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, " a", ["<s>", "▁", "▁a"]),
        ({}, "abc", ["<s>", "▁a", "bc"]),
        ({}, "b      b", ["<s>", "▁", "b", "▁▁▁▁", "▁▁", "b"]),
        ({}, "a</s>aé", ["<s>", "▁a", "</s>", "▁a", "<0xC3>", "<0xA9>"]),
        ({"add_space_prefix": False}, "a</s> a", ["<s>", "a", "</s>", "▁a"]),
        ({"add_bos_token": False, "add_eos_token": True}, "a", ["▁a", "</s>"]),
    ],
)
def test_sentencepiece_keeps_spaces_and_merges_by_score(tokenizer_of, keys, text, expected):
    tokenizer = tokenizer_of(sentencepiece_keys(**keys))
    assert tokens(tokenizer, text, add_special_tokens=True) == expected
    if "</s>" not in text:
        assert tokenizer.decode(tokenizer.encode(text, False), skip_special_tokens=True) == text


@pytest.mark.parametrize(("merges", "expected"), [(["a b", "b c"], ["ab", "c"]), (["b c", "a b"], ["a", "bc"])])
def test_the_listed_merges_stand_in_for_scores_that_are_all_the_same(tokenizer_of, merges, expected):
    keys = sentencepiece_keys({"ab": 0.0, "bc": 0.0}, merges=merges, add_space_prefix=False)
    assert tokens(tokenizer_of(keys), "abc") == expected


@pytest.mark.parametrize(("name", "expected"), [("Phi-3 Mini", ["▁a"]), ("Other", ["▁", "<0x0A>", "a"])])
def test_phi3s_markers_take_the_space_after_them(tokenizer_of, name, expected):
    keys = sentencepiece_keys(others={"<|user|>": CONTROL, "<|endoftext|>": CONTROL}) | {"general.name": name}
    assert tokens(tokenizer_of(keys), "<|user|>\na") == ["<|user|>", *expected]


@pytest.mark.parametrize(("split", "is_whole"), [("llama-bpe", True), ("tekken", True), ("qwen2", False)])
def test_a_word_that_no_merge_makes_is_one_token_where_llama_cpp_says_so(tokenizer_of, split, is_whole):
    keys = byte_level_keys(others={as_bytes(" Việt"): NORMAL, "<s>": CONTROL}, pre=split, bos_token_id=258)
    expected = [258, 257] if is_whole else list(" Việt".encode())
    assert tokenizer_of(keys).encode(" Việt", add_special_tokens=True) == expected


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("gpt-2", ["1234", " aB", ".", "\n"]),
        ("default", ["123", "4", " aB", ".", "\n"]),
        ("smollm", ["1", "2", "3", "4", " aB", ".", "\n"]),
        ("qwen2", ["1", "2", "3", "4", " aB", ".\n"]),
        ("llama-bpe", ["123", "4", " aB", ".\n"]),
        ("minicpm5", ["123", "4", " aB", ".\n"]),
        ("gpt-4o", ["123", "4", " a", "B", ".\n"]),
        ("deepseek-llm", ["1234", " aB", ".", "\n"]),
    ],
)
def test_each_split_cuts_words_in_its_own_way(tokenizer_of, split, expected):
    merges = [("1", "2"), ("12", "3"), ("123", "4"), (" ", "a"), (" a", "B"), (".", "\n")]
    assert tokens(tokenizer_of(byte_level_keys(merges, pre=split, add_bos_token=False)), "1234 aB.\n") == list(
        map(as_bytes, expected)
    )


def test_added_tokens_keep_their_ids_and_text_and_nothing_is_normalized(tokenizer_of):
    others = {DEEPSEEK_BOS: CONTROL, DEEPSEEK_EOS: CONTROL, DEEPSEEK_USER: USER_DEFINED, "Grüße": USER_DEFINED}
    keys = byte_level_keys(others=others, pre="deepseek-r1-qwen", bos_token_id=257, eos_token_id=258)
    tokenizer, text = tokenizer_of(keys | {"tokenizer.ggml.add_bos_token": True}), f"{DEEPSEEK_USER}Grüßee\u0301"
    token_ids = tokenizer.encode(text + DEEPSEEK_EOS, add_special_tokens=True)
    assert token_ids == [257, 259, 260, *"e\u0301".encode(), 258]
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == text
    assert tokenizer.auto.backend_tokenizer.get_vocab_size() == 261


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (["<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>", "<|eom_id|>"], [0, 2, 3]),
        (["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|fim_prefix|>", "<|file_sep|>"], [0, 2, 4]),
        (["<|return|>", "<|end|>", "<|call|>"], [0, 2]),
        (["<|stop|>", "<|end|>"], [0, 1]),
    ],
)
def test_a_reply_ends_at_each_token_that_llama_cpp_ends_it_at(tokenizer_of, markers, expected):
    keys = byte_level_keys(others=dict.fromkeys(markers, CONTROL), eos_token_id=257)
    assert tokenizer_of(keys).eos_token_ids == {257 + each for each in expected}


def test_ollamas_keys_add_no_marker_and_list_more_end_tokens(tokenizer_of):
    keys = byte_level_keys(others=dict.fromkeys(["<a>", "<b>", "<c>"], CONTROL), eos_token_id=257, padding_token_id=258)
    own = {"add_eos_token": False, "add_padding_token": False, "add_unknown_token": False, "eos_token_ids": [257, 259]}
    tokenizer = tokenizer_of(keys | {f"tokenizer.ggml.{key}": value for key, value in own.items()})
    assert tokenizer.encode("a", add_special_tokens=True) == [ord("a")]
    assert tokenizer.eos_token_ids == {257, 259}


def test_an_ordinary_token_that_is_named_as_a_marker_stays_ordinary(tokenizer_of):
    keys = byte_level_keys([(",", ",")], bos_token_id=ord(","), eos_token_id=ord(","))
    tokenizer = tokenizer_of(keys | {"tokenizer.chat_template": "{{ bos_token }}"})
    assert tokenizer.encode(",,,", add_special_tokens=False) == [256, ord(",")]
    assert tokenizer.decode([ord(",")], skip_special_tokens=True) == ","
    assert tokenizer.render_chat([{"role": "user", "content": "a"}]) == ","


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_a_chat_begins_with_one_start_token(tokenizer_of, start):
    tokenizer = tokenizer_of(sentencepiece_keys() | {"tokenizer.chat_template": start + "{{ messages[0].content }}"})
    assert tokens(tokenizer, tokenizer.render_chat([{"role": "user", "content": "a"}])) == ["<s>", "▁a"]


def test_a_chat_with_tools_takes_the_template_for_them(tokenizer_of):
    templates = {"": CHAT_TEMPLATE, "s": ["tool_use"], ".tool_use": "{{ tools[0].name }}"}
    tokenizer = tokenizer_of(
        byte_level_keys() | {f"tokenizer.chat_template{key}": own for key, own in templates.items()}
    )
    chat = [{"role": "user", "content": "a"}]
    assert tokenizer.render_chat(chat) == "<|im_start|>user\na<|im_end|>\n"
    assert tokenizer.render_chat(chat, tools=[{"name": "add"}]) == "add"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (byte_level_keys(pre="kimi-k2"), "splits text as kimi-k2"),
        (byte_level_keys(model="rwkv"), "of the kind rwkv"),
        (byte_level_keys(dna_auto_tags=True), "tokenizer.ggml.dna_auto_tags"),
        (byte_level_keys(**{"metaspace.prepend_scheme": "first"}), "prepend_scheme is 'first'"),
        (byte_level_keys(add_bos_token=True), "lacks the key tokenizer.ggml.bos_token_id"),
        (sentencepiece_keys({"ab": -1000.0, "bc": -1000.0}), "scores are all the same"),
    ],
)
def test_a_tokenizer_that_cannot_be_reproduced_is_refused_by_name(tokenizer_of, keys, words):
    with pytest.raises(LaunchError, match=words):
        tokenizer_of(keys)
