"""Small tokenizers with the markers and rules of published ones, in the files that llama.cpp's converter reads."""

import io
import json
from typing import NamedTuple

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_WORDS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_WORDS

VOCAB_SIZE = 416
TEXTS = ["The quick brown fox isn't 12345 years old.\n\nIt's  <s>over</s> here", "ÉCOLE für Grüße, cafe\u0301 नमस्ते"]
_LEARNT = 400  # tokens, with the markers

_CLITIC = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = rf"{_CLITIC}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}?|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


class Family(NamedTuple):
    kind: str  # a value of `tokenizer.ggml.pre`, or the name of a model that has no such split
    start: str | None
    ends: tuple[str, ...]  # as generation_config.json lists them
    turn: str  # in the chat template, where {} is a message
    others: tuple[str, ...]  # special tokens
    words: str = ""

    @property
    def markers(self):
        return [*filter(None, [self.start]), *self.ends, *self.others]


_CHATML, _CHATML_ENDS = "<|im_start|>user\n{}<|im_end|>\n", ("<|im_end|>", "<|endoftext|>")
QWEN3 = Family("qwen2", None, _CHATML_ENDS, _CHATML, ("<|im_start|>",), QWEN2_WORDS)
QWEN3_5 = QWEN3._replace(kind="qwen35", words=QWEN3_5_WORDS)
LFM2 = Family("lfm2", "<|startoftext|>", ("<|im_end|>",), _CHATML, ("<|im_start|>",), _LLAMA3_WORDS)
GPT_OSS = Family(
    "gpt-4o",
    None,
    ("<|return|>", "<|endoftext|>", "<|call|>"),
    "<|start|>user<|channel|>final<|message|>{}<|end|>",
    ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    _O200K_WORDS,
)
GEMMA3 = Family(
    "gemma3", "<bos>", ("<eos>", "<end_of_turn>"), "<start_of_turn>user\n{}<end_of_turn>\n", ("<start_of_turn>",)
)
GEMMA4 = Family(
    "gemma4",
    "<bos>",
    ("<eos>", "<turn|>", "<|tool_response>"),
    "<|turn>user\n<|channel>thought<channel|>{}<turn|>\n",
    ("<|turn>", "<|channel>", "<channel|>"),
)
PHI3 = Family("phi3", "<s>", ("<|endoftext|>", "<|end|>"), "<|user|>\n{}<|end|>\n", ("<|user|>",))


def save_tokenizer(family, folder):
    """Gives the tokenizer as transformers loads it from there."""
    template = "{% for message in messages %}" + family.turn.format("{{ message.content }}") + "{% endfor %}"
    named = {"bos_token": family.start, "eos_token": family.ends[0], "add_bos_token": bool(family.start)}
    named["chat_template"] = "{{ bos_token }}" * bool(family.start) + template
    tokenizer = _byte_level(family, named) if family.words else _sentencepiece(family, named, folder)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    # The converter reads these here, where earlier releases of transformers saved them.
    added = {at: each.__getstate__() for at, each in tokenizer.added_tokens_decoder.items()}
    settings |= {"added_tokens_decoder": added, "add_bos_token": bool(family.start)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return AutoTokenizer.from_pretrained(folder)


def _byte_level(family, named):
    codec, to_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    codec.normalizer = normalizers.NFC() if family.kind.startswith("qwen") else None
    codec.pre_tokenizer, codec.decoder = to_bytes, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=_LEARNT - 90, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    # Merges that cross the edges of words show a wrong split.
    codec.train_from_iterator([*TEXTS, *["ÉCOLE", "12345", "n't", ".\n\n", "स्ते"] * 9], trainer)
    codec.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(family.words), "isolated"), to_bytes])
    codec.add_special_tokens(family.markers)
    return PreTrainedTokenizerFast(tokenizer_object=codec, **named)


def _sentencepiece(family, named, folder):
    """Gemma's vocabulary has HTML's tags, and runs of white space."""
    is_gemma, model = family is not PHI3, io.BytesIO()
    plain = ["<s>", "</s>", "\n", "\n\n", "▁▁"] * is_gemma
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        model_type="bpe",
        vocab_size=_LEARNT,
        hard_vocab_limit=False,
        byte_fallback=True,
        add_dummy_prefix=not is_gemma,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        bos_id=-1,
        eos_id=-1,
        control_symbols=["<pad>", "<mask>", *family.markers],
        user_defined_symbols=plain,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    kind, options = (GemmaTokenizer, {}) if is_gemma else (LlamaTokenizer, {"legacy": True})
    tokenizer = kind.from_pretrained(folder, **named, **options, extra_special_tokens=family.markers)
    if family is GEMMA3:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    if family is PHI3:
        tokenizer.add_tokens([AddedToken(text, rstrip=True, special=True) for text in ("<|user|>", "<|end|>")])
    return tokenizer
