"""A compiled guide, and one request's way through it."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from xgrammar import GrammarMatcher, TokenizerInfo

from omni.guided.compiler import Built, slow_mask_message
from omni.guided.preamble import Preamble
from omni.guided.tags import format_of
from omni.guided.validation import check_json
from omni.kernels.masks import bitmask_of, warm_up
from omni.options.guide import Guide
from scheduling.request import TextStream

_PAUSE_SECONDS = 2.0

_NEVER = frozenset((0xC0, 0xC1, *range(0xF5, 0x100)))
_NOT_AFTER = {0xE0: range(0x80, 0xA0), 0xED: range(0xA0, 0xC0), 0xF0: range(0x80, 0x90), 0xF4: range(0x90, 0xC0)}


class SlowGuideError(RuntimeError):
    pass


class _Utf8Masks:
    """xgrammar takes an overlong form or a surrogate for one character, which decodes to several and breaks a length.

    Only the joints between tokens need checking: a tokenizer learns its longer tokens from valid text.
    """

    def __init__(self, tokens: Sequence[bytes], vocab_size: int) -> None:
        high = {token_id: token for token_id, token in enumerate(tokens) if not token.isascii()}

        def without(first_bytes: Collection[int]) -> np.ndarray:
            return ~bitmask_of([token_id for token_id, token in high.items() if token[0] in first_bytes], vocab_size)

        self.at_start = without(_NEVER)
        after_byte = {lead: self.at_start & without(banned) for lead, banned in _NOT_AFTER.items()}
        self._after = {token_id: after_byte[token[-1]] for token_id, token in high.items() if token[-1] in after_byte}

    def after(self, token_id: int) -> np.ndarray:
        return self._after.get(token_id, self.at_start)


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, eos_token_ids: Collection[int]) -> None:
        """`tokenizer` is transformers'. `size` is the width of the logits, which may be padded."""
        if not eos_token_ids:
            raise ValueError("it has no end-of-sequence token to end a match with")
        self.size = size
        self.eos_token_ids = frozenset(eos_token_ids)
        self.tokens = TokenizerInfo.from_huggingface(tokenizer, vocab_size=size, stop_token_ids=sorted(eos_token_ids))
        self.utf8 = _Utf8Masks(self.tokens.decoded_vocab, size)
        self.eos_only = bitmask_of(eos_token_ids, size)
        self.special = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and token_id < size and token_id not in eos_token_ids
        }
        warm_up()


class Compiled:
    """Shared by every request with the same guide."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        guide: Guide,
        preamble: Preamble | None,
        built: Built,
        max_mask_s: float = math.inf,
    ) -> None:
        self.max_mask_s = max_mask_s
        self._overrun = ""
        self._paused_until = -math.inf
        self.vocabulary = vocabulary
        self.preamble = preamble or Preamble()
        self.ebnf = built.ebnf
        self.grammar = built.load(vocabulary.tokens)
        self.num_bytes = self.grammar.memory_size_bytes + len(built.ebnf)
        self.layout = None  # where the output holds JSON, as a structural-tag format
        if guide.json is not None:
            self.layout = {"type": "json_schema", "json_schema": guide.json}
        elif guide.structural_tag is not None:
            self.layout = format_of(guide.structural_tag)
        # xgrammar takes a control token for the text of its name, so any string could hold one. Only grammars and
        # tags can mean to.
        marks = self.preamble.marks
        is_plain = guide.grammar is None and guide.structural_tag is None
        banned = [token_id for token_id, name in vocabulary.special.items() if is_plain and name not in marks]
        self.unbanned = ~bitmask_of(banned, vocabulary.size)

    def start(self, stop_token_ids: Collection[int] = ()) -> "Constraint":
        return Constraint(self, stop_token_ids)

    def timed(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """xgrammar can't be interrupted, but a slow call is the last: an ambiguous grammar only gets slower."""
        self.check_not_paused()
        started = time.thread_time()
        result = call(*arguments)
        if (seconds := time.thread_time() - started) > self.max_mask_s:
            raise self.pause(slow_mask_message(seconds, self.max_mask_s))
        return result

    def validate(self, text: str, schema: Any) -> None:
        self.check(text, {"type": "json_schema", "json_schema": schema})

    def check(self, text: str, layout: dict[str, Any]) -> None:
        self.check_not_paused()
        try:
            check_json(text, layout)
        except TimeoutError as error:
            raise self.pause(str(error)) from None
        except ValueError as error:
            raise ValueError(f"the output doesn't fit its schema: {error}") from None

    def pause(self, overrun: str) -> SlowGuideError:
        """After one of a guide's requests overruns, the rest fail at once, or `n` would multiply the cost."""
        self._overrun, self._paused_until = overrun, time.monotonic() + _PAUSE_SECONDS
        return SlowGuideError(overrun)

    def check_not_paused(self) -> None:
        if time.monotonic() < self._paused_until:
            raise SlowGuideError(f"for another request with the same guide, {self._overrun}")


class Constraint:
    """It follows the tokens that a request keeps, so preemption and discarded samples don't touch it."""

    def __init__(self, compiled: Compiled, stop_token_ids: Collection[int]) -> None:
        self.compiled = compiled
        self.ebnf = compiled.ebnf  # for a backend that makes its own masks
        stops = sorted(compiled.vocabulary.eos_token_ids.union(stop_token_ids))
        self._matcher = GrammarMatcher(compiled.grammar, override_stop_tokens=stops)
        self._allowed = compiled.unbanned | bitmask_of(stops, compiled.vocabulary.size)
        self._well_formed = compiled.vocabulary.utf8.at_start
        self.has_ended = False

    def fill(self, bitmask: np.ndarray, row: int, guesses: Sequence[int] = ()) -> None:
        """Set the bits of the tokens that may come next, and clear the rest. Each later row follows one more guess."""
        self._fill(bitmask, row)
        before, num_taken = (self.has_ended, self._well_formed), 0
        try:
            for later, token_id in enumerate(guesses, row + 1):
                was_ended = self.has_ended
                if not self.accept(token_id):
                    break  # it can't be sampled, so the rows after it go unused
                num_taken += not was_ended
                if self._matcher.is_terminated() and not self.has_ended:
                    break  # by a stop token
                self._fill(bitmask, later)
        finally:
            if num_taken:
                self._matcher.rollback(num_taken)
            self.has_ended, self._well_formed = before

    def _fill(self, bitmask: np.ndarray, row: int) -> None:
        if self.has_ended:  # only with `ignore_eos`
            bitmask[row] = self.compiled.vocabulary.eos_only
        else:
            self.compiled.timed(self._matcher.fill_next_token_bitmask, bitmask, row)
            bitmask[row] &= self._allowed & self._well_formed

    def accept(self, token_id: int) -> bool:
        is_eos = token_id in self.compiled.vocabulary.eos_token_ids
        if self.has_ended:
            return is_eos
        word, bit = divmod(token_id, 32)
        if not (self._allowed[word] & self._well_formed[word]) >> bit & 1:  # a backend's own masks lack these two
            return False
        accepted: bool = self.compiled.timed(self._matcher.accept_token, token_id)
        self.has_ended = is_eos and self._matcher.is_terminated()
        self._well_formed = self.compiled.vocabulary.utf8.after(token_id)
        return accepted

    @property
    def is_complete(self) -> bool:
        return self.has_ended or self._matcher.is_completed()

    def guard(self, text: TextStream) -> TextStream:
        """`text`, made to advance this constraint, and to fail rather than stop on output that doesn't fit."""
        return _GuidedText(self, text)


class _GuidedText:
    def __init__(self, constraint: Constraint, text: TextStream) -> None:
        self.stopped = False
        self._constraint = constraint
        self._text = text
        self._pieces: list[str] = []

    def push(self, token_id: int) -> str:
        if not self._constraint.accept(token_id):
            raise ValueError(
                f"token {token_id} breaks the guide: no token could go on with it, logit_bias or a program banned all "
                "that could, or it is a special token or ill-formed UTF-8, which the SGLang backend doesn't mask"
            )
        piece = "" if self._constraint.has_ended else self._text.push(token_id)
        self.stopped = self._text.stopped
        self._pieces.append(piece)
        return piece

    def finish(self, reason: str) -> str:
        rest = self._text.finish(reason)
        if reason == "stop":
            self._check("".join(self._pieces) + rest)
        return rest

    def _check(self, text: str) -> None:
        compiled = self._constraint.compiled
        compiled.check_not_paused()
        if self.stopped:  # by a stop string, which the matcher has read but the text leaves out
            matcher = GrammarMatcher(compiled.grammar)
            is_complete = compiled.preamble.can_end(text) or (matcher.accept_string(text) and matcher.is_completed())
        else:
            is_complete = self._constraint.is_complete
        if not is_complete:
            cause = "a stop string" if self.stopped else "a stop token"
            raise ValueError(f"{cause} cut the output short of its guide, after {text[-80:]!r}")
        if compiled.layout is not None:
            compiled.check(compiled.preamble.answer_in(text), compiled.layout)
