"""Drives a `Decoder` by hand, as a runner would."""

import random
from collections import defaultdict
from itertools import accumulate

import torch

from omni.checkpoint import Checkpoint
from omni.kernels import kernels_for
from omni.kernels.interface import BLOCK_SIZE, PagedBatch, SequenceSpan
from omni.models import load_model
from omni.program.sites import layer_site
from tests.tiny_models import assert_rows_match


def load(model, *, dtype=torch.float32, dummy=False, trust_remote_code=False, max_model_len=None, **options):
    kernels = kernels_for(torch.device("cpu"), dtype)
    return load_model(
        Checkpoint.open(model),
        kernels,
        dummy=dummy,
        trust_remote_code=trust_remote_code,
        max_model_len=max_model_len,
        **options,
    ).decoder


def random_sequences(*lengths, vocab_size=256):
    rng = random.Random(0)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


class Recorder:
    """Adds `edits[layer]` to a layer's rows, and keeps a copy of every layer."""

    sites = ()

    def __init__(self, edits):
        self.edited = {layer_site(layer): vector for layer, vector in edits.items()}
        self._parts = defaultdict(list)

    @property
    def layers(self):
        assert list(self._parts) == list(map(layer_site, range(len(self._parts))))
        return [torch.cat(parts) for parts in self._parts.values()]

    def visit(self, site, rows, first_row=0):
        if site in self.edited:
            rows += self.edited[site]
        self._parts[site].append(rows.to(torch.float32, copy=True))
        return rows


@torch.inference_mode()
def run(decoder, sequences, edits=None, chunk_sizes=(1, 1, 5, 16, 23)):
    """Each sequence's layers and "logprobs", computed in random chunks, packed in random order, on scattered pages."""
    rng = random.Random(1)
    width = -(-max(map(len, sequences)) // BLOCK_SIZE)
    pages = rng.sample(range(2 * width * len(sequences)), width * len(sequences))
    tables = [pages[i * width : (i + 1) * width] for i in range(len(sequences))]
    decoder.allocate_cache(2 * len(pages))
    if decoder.recurrent is not None:
        decoder.recurrent.allocate(len(sequences))
        for index in range(len(sequences)):
            decoder.recurrent.copy(None, index)
    computed = [0] * len(sequences)
    results = [defaultdict(list) for _ in sequences]
    names = [*range(decoder.num_layers + 1), "final", "logprobs"]
    while unfinished := [i for i, sequence in enumerate(sequences) if computed[i] < len(sequence)]:
        rng.shuffle(unfinished)
        spans = {
            i: range(computed[i], min(computed[i] + rng.choice(chunk_sizes), len(sequences[i]))) for i in unfinished
        }
        token_ids = _int32([sequences[i][position] for i, span in spans.items() for position in span])
        recorder = Recorder(edits or {})
        final = decoder.forward(decoder.embed(token_ids), _batch(spans, tables, token_ids), recorder)
        logits = decoder.logits(final)
        assert logits.dtype == torch.float32
        assert torch.equal(final.float(), recorder.layers[-1])
        if not edits:
            torch.testing.assert_close(decoder.final_norm(recorder.layers[-2].to(final.dtype)), final)
        for name, rows in zip(names, [*recorder.layers, logits.log_softmax(-1)], strict=True):
            for i, part in zip(spans, rows.split([len(span) for span in spans.values()]), strict=True):
                results[i][name].append(part)
                computed[i] = spans[i].stop
    return [{name: torch.cat(parts).numpy() for name, parts in result.items()} for result in results]


def assert_matches_reference(decoder, reference, sequences, **options):
    for sequence, actual in zip(sequences, run(decoder, sequences, **options), strict=True):
        assert abs(actual.pop("logprobs") - reference.logprobs(sequence)).max() < 1e-3
        expected = reference.states(sequence)
        assert actual.keys() == expected.keys()
        for layer, rows in expected.items():
            assert_rows_match(actual[layer], rows)


def _batch(spans, tables, token_ids):
    starts = [0, *accumulate(map(len, spans.values()))]
    rows = [(tables[i], position) for i, span in spans.items() for position in span]
    return PagedBatch(
        positions=_int32([position for _, position in rows]),
        slots=_int32([table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for table, position in rows]),
        query_starts=_int32(starts),
        context_lens=_int32([span.stop for span in spans.values()]),
        block_tables=_int32([tables[i] for i in spans]),
        max_query_len=max(map(len, spans.values())),
        token_ids=token_ids,
        spans=[
            SequenceSpan(span.start, len(span), start, i)
            for (i, span), start in zip(spans.items(), starts, strict=False)
        ],
    )


def _int32(values):
    return torch.tensor(values, dtype=torch.int32)
