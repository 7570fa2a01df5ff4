"""Checks recorded generations against their grammars, with the compiler and the masks that a server uses."""

from typing import Any

import torch

from omni.checkpoint import Checkpoint
from omni.guided.compiler import Compiler
from omni.guided.constraint import Compiled, Constraint, Vocabulary
from omni.guided.recording import Case, Recording
from omni.kernels.masks import apply_bitmask, full_bitmask
from omni.options.guide import Guide
from omni.options.sampling import check_token_ids
from omni.tokenizer.pretrained import PretrainedTokenizer


class RecordingCheck:
    def __init__(self, recording: Recording, max_guide_kb: float) -> None:
        self._max_guide_kb = max_guide_kb
        check_token_ids("all_stop_token_ids", recording.all_stop_token_ids, recording.vocab_size)
        self._tokenizer = PretrainedTokenizer(Checkpoint.open(recording.model_id))
        self._vocabulary = Vocabulary(self._tokenizer.auto, recording.vocab_size, recording.all_stop_token_ids)
        self._compiler = Compiler(self._vocabulary.tokens)

    def check(self, case: Case) -> None:
        """Raise a `ValueError` that says why the case fails."""
        token_ids = case.generation_token_ids
        if not token_ids:
            raise ValueError("generation_token_ids is empty")
        check_token_ids("generation_token_ids", token_ids, self._vocabulary.size)
        self._check_encoding(case.completion, token_ids)
        constraint = self._compile(case.grammar.format)
        if case.grammar.covers_all:
            self._check_masks(constraint, token_ids)

    def _check_encoding(self, completion: str, token_ids: list[int]) -> None:
        encoded, recorded = self._tokenizer.encode(completion, add_special_tokens=False), token_ids[:-1]
        if encoded != recorded:
            index = next(i for i in range(len(token_ids)) if encoded[i : i + 1] != recorded[i : i + 1])
            found = f"has id {encoded[index]} there" if index < len(encoded) else "ends there"
            raise self._failure(token_ids, index, f"is not what completion encodes to, which {found}")

    def _compile(self, layout: Any) -> Constraint:
        guide = Guide(structural_tag={"type": "structural_tag", "format": layout}).checked()
        guide.check_size(self._max_guide_kb)
        return Compiled(self._vocabulary, guide, None, self._compiler.build(guide)).start()

    def _check_masks(self, constraint: Constraint, token_ids: list[int]) -> None:
        bitmask = full_bitmask(1, self._vocabulary.size)
        for index, token_id in enumerate(token_ids):
            if constraint.has_ended:
                raise self._failure(token_ids, index, "comes after the match has ended")
            logits = torch.zeros(1, self._vocabulary.size)
            constraint.fill(bitmask, 0)
            apply_bitmask(logits, torch.from_numpy(bitmask))
            if logits[0, token_id].isinf() or not constraint.accept(token_id):
                raise self._failure(token_ids, index, "is masked")
        if not constraint.has_ended:
            raise self._failure(token_ids, len(token_ids) - 1, "is the last, but doesn't end the match")

    def _failure(self, token_ids: list[int], index: int, problem: str) -> ValueError:
        text, before = (self._tokenizer.decode(ids, False) for ids in ([token_ids[index]], token_ids[:index]))
        return ValueError(f"token {index} (id {token_ids[index]}, {text!r}) {problem}; the text before it: {before!r}")
