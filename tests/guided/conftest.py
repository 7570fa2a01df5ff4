import random

import numpy as np
import pytest

from omni import Guide
from omni.checkpoint import Checkpoint
from omni.guided.compiler import Compiler
from omni.guided.constraint import Compiled, Vocabulary
from omni.kernels.masks import full_bitmask
from omni.tokenizer.pretrained import PretrainedTokenizer
from tests.tiny_models import EOS_TOKEN_ID, VOCAB_SIZE


class Language:
    """What a guide admits, for a tokenizer with a token a byte."""

    def __init__(self, compiled):
        self.compiled = compiled

    def __contains__(self, text):
        constraint = self.compiled.start()
        return all(map(constraint.accept, text.encode())) and constraint.is_complete

    def samples(self, count):
        """Random walks through the masks, drawn to the tokens that end things."""
        rng, bitmask = random.Random(0), full_bitmask(1, VOCAB_SIZE)
        weights = np.ones(VOCAB_SIZE)
        weights[[*b'"]},\\\t', EOS_TOKEN_ID]] = 20
        for _ in range(count):
            constraint, token_ids = self.compiled.start(), []
            while not constraint.has_ended:
                constraint.fill(bitmask, 0)
                allowed = np.unpackbits(bitmask.view(np.uint8), bitorder="little")[:VOCAB_SIZE]
                token_ids += rng.choices(range(VOCAB_SIZE), cum_weights=(weights * allowed).cumsum())
                assert constraint.accept(token_ids[-1])
            yield bytes(token_ids[:-1]).decode()


@pytest.fixture(scope="session")
def byte_tokenizer(tiny_llama):
    return PretrainedTokenizer(Checkpoint.open(tiny_llama))


@pytest.fixture(scope="session")
def language(byte_tokenizer):
    vocabulary = Vocabulary(byte_tokenizer.auto, VOCAB_SIZE, [EOS_TOKEN_ID])
    compiler = Compiler(vocabulary.tokens)

    def language(preamble=None, **fields):
        guide = Guide(**fields).checked()
        return Language(Compiled(vocabulary, guide, preamble, compiler.build(guide, preamble)))

    return language
