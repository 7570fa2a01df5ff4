"""How a request picks its tokens, and which log-probabilities it wants."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
MAX_LOGPROBS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 256

LogprobsMode = Literal["raw", "processed"]

# Every bound is inclusive, and NaN lies inside none.
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-3, 1e3),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}

# The options that a sampler reads for a whole batch at once.
_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
SAMPLING_DTYPE = np.dtype(
    [
        *((name, np.float32) for name in _NUMBERS),
        ("top_k", np.int64),
        ("seed", np.uint64),
        *((name, np.bool_) for name in ("is_adjusted", "is_masked", "wants_logprobs", "wants_processed")),
    ]
)


class Sampling(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    max_tokens: Annotated[int, "With 0, the model only reads the prompt."] = 128
    min_tokens: Annotated[int, "No stop counts among this many first tokens."] = 0
    temperature: Annotated[float, "0 is greedy. It applies before top_k, top_p and min_p, in that order."] = 0.0
    top_p: Annotated[float, "Keeps this much of the probability."] = 1.0
    top_k: Annotated[int, "0 and -1 keep every token."] = 0
    min_p: Annotated[float, "As a share of the likeliest token's probability."] = 0.0
    seed: Annotated[int | None, "Gives the same tokens alone and in any batch."] = None
    presence_penalty: Annotated[float, "Counts the reply's tokens."] = 0.0
    frequency_penalty: Annotated[float, "Counts the reply's tokens."] = 0.0
    repetition_penalty: Annotated[float, "Counts the prompt's tokens too."] = 1.0
    logit_bias: Annotated[dict[int, float], "By token id. It is added after the penalties."] = {}
    allowed_token_ids: Annotated[list[int] | None, "The only tokens that may be sampled."] = None
    bad_words: Annotated[list[str], "Bans each one's tokens. The model can still spell it in others."] = []
    stop: Annotated[str | list[str], "The text has no part of a stop string, but the ids do."] = []
    stop_token_ids: Annotated[list[int], "Such a token is in the ids, and not in the text."] = []
    ignore_eos: Annotated[bool, "Goes on past the end of sequence."] = False
    logprobs: Annotated[int | None, "How many top tokens to report."] = None
    prompt_logprobs: Annotated[int | None, "The same for the prompt."] = None
    logprob_token_ids: Annotated[list[int], "Tokens to report at every position."] = []
    logprobs_mode: Annotated[LogprobsMode | None, "In place of --logprobs-mode."] = None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None or bool(self.logprob_token_ids)

    @property
    def wants_processed(self) -> bool:
        return self.wants_logprobs and self.logprobs_mode == "processed"

    def shown(self, entry: dict[int, float]) -> dict[int, float]:
        """A processed entry's top tokens are only those that could have been sampled."""
        if not self.wants_processed:
            return entry
        return {each: value for each, value in entry.items() if value != -math.inf or each in self.logprob_token_ids}

    def as_record(self, seed: int, is_masked: bool = False) -> tuple[float, ...]:
        """One element of `SAMPLING_DTYPE`."""
        is_penalized = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        flags = bool(is_penalized or self.logit_bias), is_masked, self.wants_logprobs, self.wants_processed
        return *(getattr(self, name) for name in _NUMBERS), min(self.top_k, 2**62), seed % 2**64, *flags

    def check(self, vocab_size: int) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"from {low:g} to {high:g}"
                raise ValueError(f"{name} is {value}: it must be {bounds}")
        for name in ("logit_bias", "stop_token_ids", "logprob_token_ids", "allowed_token_ids"):
            check_token_ids(name, list(getattr(self, name) or ()), vocab_size)
        if self.allowed_token_ids == []:
            raise ValueError("allowed_token_ids is empty, which leaves no token: leave it out to allow them all")
        if len(self.bad_words) > MAX_BAD_WORDS or any(len(word) > MAX_BAD_WORD_CHARS for word in self.bad_words):
            raise ValueError(f"bad_words may hold {MAX_BAD_WORDS} words of {MAX_BAD_WORD_CHARS} characters each")
        if not all(map(str.strip, self.bad_words)):
            raise ValueError("bad_words holds a word that is empty or only spaces: ban such a token with logit_bias")
        if len(self.logprob_token_ids) > MAX_LOGPROBS:
            raise ValueError(f"logprob_token_ids has {len(self.logprob_token_ids)} ids: the limit is {MAX_LOGPROBS}")
        for token_id, bias in self.logit_bias.items():
            if not bias <= 1e6:
                raise ValueError(f"logit_bias of token {token_id} is {bias}: it must be at most 1e6")
        if "" in self.stop_strings:
            raise ValueError("stop holds an empty string, which would match at once")


def suggested_sampling(settings: Mapping[str, Any]) -> dict[str, float]:
    """The options that a generation_config.json sets."""
    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    suggested = {name: settings[name] for name in names if settings.get(name) is not None}
    if settings.get("do_sample") is not None:  # as transformers reads it
        suggested["temperature"] = suggested.get("temperature", 1.0) if settings["do_sample"] else 0.0
    return suggested


def check_token_ids(name: str, token_ids: list[int], vocab_size: int) -> None:
    for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token_id < vocab_size:
            raise ValueError(f"token id {token_id} in {name} is out of range: this model has 0 to {vocab_size - 1}")


def bad_logits_message(position: int) -> str:
    return (
        f"the model's logits at position {position} hold NaN or infinity, so they predict no token: "
        "a state may have overflowed its dtype, so steer less or use a wider --dtype; or a program may have given NaN"
    )
