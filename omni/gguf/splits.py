"""How llama.cpp cuts a text into words before it merges their bytes, for each value of `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    takes_whole_words: bool = False  # a word that is a token is that token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says


def _any_of(*choices: str) -> str:
    return "|".join(choices)


def _words(word: str, number: str, others: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return _any_of(word, number, f" ?{others}", r"\s*[\r\n]+", _SPACES)


_SPACES = r"\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_CLITIC = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _any_of(_CLITIC, _LEAD + r"\p{L}+")
_GPT2 = _any_of("'(?:[stmd]|[rv]e|ll)", r" ?\p{L}+", r" ?\p{N}+", r" ?[^\s\p{L}\p{N}]+", _SPACES)
_LLAMA3 = _words(_WORD, _THREE_DIGITS)
_QWEN35 = _words(_any_of(_CLITIC, _LEAD + r"[\p{L}\p{M}]+"), _DIGIT, r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"

# As in the models' own tokenizers. llama.cpp tells the cases apart only in ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&\P{Ll}]", r"[\p{L}\p{M}&&[^\p{Lu}\p{Lt}]]"
_CAMEL_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_OTHERS_OR_PATH = r"[^\s\p{L}\p{N}]+[\r\n/]*"

# DeepSeek's first tokenizer lists the letters that have a case, less these.
_UNLISTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab6f"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}\u0295&&[^" + _UNLISTED + "]]+"
_DEEPSEEK_MARKS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_DEEPSEEK3_WORD = _any_of(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+")
_DEEPSEEK3 = _any_of(_DEEPSEEK3_WORD, r" ?[\p{P}\p{S}]+[\r\n]*", r"\s*[\r\n]+", _SPACES)

_BY_NAMES = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 mpt olmo phi-2 gigachat mellum trillion granite-docling a.x-4.0": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Split((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Split((_LLAMA3,), takes_whole_words=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Split((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge": Split((_words(_WORD, _DIGIT),)),
    "minicpm5": Split((_THREE_DIGITS, _words(_WORD, _DIGITS)), takes_whole_words=True),
    "qwen35": Split((_QWEN35,)),
    "seed-coder": Split((_words(_WORD, _DIGIT, r"[^\s\p{L}\p{N}]+"),)),
    "tekken pixtral": Split((_words(_CAMEL_WORD, _DIGIT, _OTHERS_OR_PATH),), takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie": Split(
        (_words(f"(?:{_CAMEL_WORD})(?:{_CLITIC})?", _THREE_DIGITS, _OTHERS_OR_PATH),)
    ),
    "bloom poro-chat gpt3-finnish": Split((_BLOOM,)),
    "viking": Split((_BLOOM, _DIGIT)),
    "deepseek-llm": Split((r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_MARKS, r"\s+\z", _DEEPSEEK_SCRIPTS, _DIGITS)),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-v3": Split((_THREE_DIGITS, r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3)),
}
SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
