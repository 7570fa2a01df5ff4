"""When the encoder runs, what its faults cost, and rows given in place of tokens."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from omni import Capture, RequestError, ServerError
from omni.config import MB, ServerConfig
from omni.media.expansion import Expander
from omni.media.processor import Piece, Placeholder, Prepared
from omni.models.interface import EncodedPiece
from omni.program.computation import InputRows
from omni.runner.encoder_cache import EncoderCache
from tests.media.files import chat, part
from tests.tiny_models import assert_rows_match

BROKEN = 13


def rows_for(seed, count=20):
    return np.random.default_rng(seed).standard_normal((count, 64), np.float32)


@torch.no_grad()
def final_state(reference, rows):
    return reference.model.model(inputs_embeds=torch.from_numpy(rows)[None]).last_hidden_state[0].numpy()


class Encoder:
    """Behind the real cache. It records what it is given."""

    def __init__(self, cache_mb):
        self.seeds, self.go = [], threading.Event()
        self.go.set()
        self._cache = EncoderCache(self, int(cache_mb * MB), torch.device("cpu"))

    def encode(self, piece, _pause):
        self.seeds.append(seed := piece.inputs["seed"])
        self.go.wait(30)
        if seed == BROKEN:
            raise RuntimeError("this one is broken")
        return EncodedPiece(rows_for(seed)[None], None)

    def run(self, *seeds, is_wanted=lambda: True):
        given = [InputRows(range(20), b"%d" % seed, Piece({"seed": seed}, range(20), [], 0)) for seed in seeds]
        return [each.content for each in self._cache.encode(given, is_wanted)]


def test_requests_that_bring_the_same_media_at_once_encode_it_once():
    encoder, requests = Encoder(cache_mb=1), [(0, 1), (1, 0, 1), (2, 0)] * 2
    encoder.go.clear()
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(encoder.run, *seeds) for seeds in requests]
        encoder.go.set()
    for seeds, future in zip(requests, futures, strict=True):
        np.testing.assert_array_equal(future.result(), [rows_for(seed)[None] for seed in seeds])
    assert sorted(encoder.seeds) == [0, 1, 2]


@pytest.mark.parametrize(("num_kept", "encoded"), [(2, [0, 1, 2, 1]), (0, [0, 1, 0, 2, 0, 1])])
def test_encoder_cache_forgets_what_was_used_longest_ago(num_kept, encoded):
    encoder = Encoder(cache_mb=(num_kept + 0.5) * rows_for(0).nbytes / MB)
    for seed in [0, 1, 0, 2, 0, 1]:
        encoder.run(seed)
    assert encoder.seeds == encoded


def test_encoder_fault_fails_only_its_request_and_caches_nothing():
    encoder = Encoder(cache_mb=1)
    for _ in range(2):
        with pytest.raises(ServerError, match="the media encoder failed: RuntimeError: this one is broken"):
            encoder.run(0, BROKEN)
    np.testing.assert_array_equal(encoder.run(0), [rows_for(0)[None]])
    assert encoder.seeds == [0, BROKEN, BROKEN]


def test_encoding_stops_once_no_one_wants_it():
    encoder = Encoder(cache_mb=1)
    encoder.run(0, 1, 2, 3, is_wanted=lambda: len(encoder.seeds) < 2)
    assert encoder.seeds == [0, 1]


def test_a_file_is_decoded_once_for_each_set_of_options():
    class Processor:
        def __init__(self):
            self.placeholders = {"image": Placeholder({"type": "image"}, "#")}
            self.token_ids, self.bidirectional_kinds, self.calls = {ord("#")}, (), []

        def check_options(self, _options):
            pass

        def prepare(self, media, options, _config):
            self.calls.append((media.data, options.get("size", 1)))
            return Prepared("##", [Piece({}, [0, 1], [], 4)])

    def encode(text):
        return list(text.encode())

    expander = Expander(processor := Processor(), 100, ServerConfig())
    requests = [
        (b"a", {"size": 1, "fps": 2}),
        (b"a", {"fps": 2, "size": 1}),
        (b"a", {"size": 2}),
        (b"b", {}),
        (b"a", {"size": 1, "fps": 2}),
    ]

    def rows_of(data, options, cache_salt=None):
        return expander.expand("x#", chat(part("image", data)), options, cache_salt, encode).input_rows[0]

    input_rows = [rows_of(*request) for request in requests]
    assert processor.calls == [(b"a", 1), (b"a", 2), (b"b", 1)]
    digests = [each.digest for each in input_rows]
    assert [digests.index(digest) for digest in digests] == [0, 0, 2, 3, 0]
    assert rows_of(b"b", {}, "another tenant").digest not in digests and len(processor.calls) == 4


def test_prompt_embeds_match_transformers_inputs_embeds(tiny, tiny_reference):
    first = rows_for(0, 70)
    second = np.concatenate([first[:40], rows_for(1, 9)])  # shares two cached blocks
    for rows in (first, second, first):
        result = tiny.generate(prompt_embeds=rows, max_tokens=4, ignore_eos=True, capture=Capture(["final"], "prompt"))
        assert_rows_match(result.hidden["final"], final_state(tiny_reference, rows))
        expected = tiny_reference.model.generate(inputs_embeds=torch.from_numpy(rows)[None], max_new_tokens=4)
        assert result.token_ids == expected[0].tolist()


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(np.zeros((2, 3)), r"must be \[n, 64\]"), (np.full((1, 64), np.nan), "NaN"), (np.zeros((0, 64)), "empty")],
)
def test_bad_prompt_embeds_are_refused(tiny, rows, cause):
    with pytest.raises(RequestError, match=cause):
        tiny.generate(prompt_embeds=rows)
