"""When the encoder runs, what its faults cost, and rows given in place of tokens."""

import msgspec
import numpy as np
import pytest
import torch

from omni import Capture, RequestError
from omni.backends.interface import Host
from omni.backends.native.encoder_cache import EncoderCache
from omni.backends.native.runner import ModelRunner
from omni.backends.step_loop import StepLoop
from omni.config import MB, ServerConfig
from omni.media.expansion import Expander
from omni.media.processor import Piece, Placeholder, Prepared
from scheduling.reader import Reader
from scheduling.request import Insert, Request
from scheduling.sampling import Sampling
from scheduling.scheduler import Budgets, Scheduler
from tests.media.files import chat, part
from tests.models.driver import load
from tests.tiny_models import assert_rows_match

BROKEN = 13


def rows_for(seed, count=20):
    return np.random.default_rng(seed).standard_normal((count, 64), np.float32)


@torch.no_grad()
def final_state(reference, rows):
    return reference.model.model(inputs_embeds=torch.from_numpy(rows)[None]).last_hidden_state[0].numpy()


class Harness:
    """The real scheduler, runner and decoder, with an encoder that records its batches."""

    def __init__(self, folder, cache_mb, max_rows, overlap=False):
        self.batches, self._outputs = [], []
        cache = EncoderCache(self, int(cache_mb * MB))
        runner = ModelRunner(load(folder), torch.device("cpu"), torch.float32, max_rows, cache)
        runner.allocate_cache(64)
        budgets = Budgets(
            max_num_seqs=8, max_num_batched_tokens=max_rows, num_blocks=64, block_size=16, state_cache_bytes=0
        )
        host = Host(ServerConfig(), self._outputs.extend, lambda: None, share_bytes=MB)
        self._loop = StepLoop(host, None, None, Scheduler(budgets), runner, overlap=overlap)

    def encode(self, pieces):
        seeds = [int(piece.features) for piece in pieces]
        self.batches.append(seeds)
        if BROKEN in seeds:
            raise RuntimeError("this one is broken")
        return [torch.from_numpy(rows_for(seed))[None] for seed in seeds]

    def run(self, *prompts):
        """A prompt is its first token and the seed of the 20 rows that follow. Gives each one's last output."""
        for index, (token_id, seed) in enumerate(prompts):
            insert = Insert(range(1, 21), b"%d" % seed, Piece("image", np.array(seed), 20))
            reader = Reader(Capture(["final"]), (5,), [39])
            self._loop.add(Request(str(index), [token_id] * 40, Sampling(max_tokens=1), [reader], inserts=[insert]))
        while self._loop.step():
            pass
        last = {output.request_id: output for output in self._outputs}
        return [last[str(index)] for index in range(len(prompts))]


def assert_is_right(output, reference, token_id, seed):
    rows = reference.model.get_input_embeddings().weight[[token_id] * 40].detach().numpy()
    rows[1:21] = rows_for(seed)
    assert_rows_match(output.rows[0], final_state(reference, rows)[-1:])


def test_encoder_runs_once_for_all_requests_of_a_step_and_then_from_its_cache(tiny_llama, tiny_reference):
    harness = Harness(tiny_llama, cache_mb=1, max_rows=256)
    prompts = [(1, 0), (2, 1), (3, 0)], [(4, 1), (5, 2)]
    for batch in prompts:
        for output, prompt in zip(harness.run(*batch), batch, strict=True):
            assert_is_right(output, tiny_reference, *prompt)
    assert harness.batches == [[0, 1], [2]]


def test_with_no_cache_neither_chunks_nor_a_prefix_hit_run_the_encoder_again(tiny_llama, tiny_reference):
    harness = Harness(tiny_llama, cache_mb=0, max_rows=7)
    for prompt, batches in [((1, 0), [[0]]), ((1, 0), [[0]]), ((2, 0), [[0], [0]])]:
        assert_is_right(*harness.run(prompt), tiny_reference, *prompt)
        assert harness.batches == batches


def test_encoder_cache_forgets_what_was_used_longest_ago(tiny_llama):
    harness = Harness(tiny_llama, cache_mb=2.5 * rows_for(0).nbytes / MB, max_rows=256)
    for token_id, seed in enumerate([0, 1, 0, 2, 0, 1]):
        harness.run((token_id, seed))
    assert harness.batches == [[0], [1], [2], [1]]


@pytest.mark.parametrize("overlap", [False, True])
def test_encoder_fault_fails_only_its_request_and_caches_nothing(tiny_llama, tiny_reference, overlap):
    harness = Harness(tiny_llama, cache_mb=1, max_rows=64, overlap=overlap)
    for _ in range(2):
        before, broken, after = harness.run((1, 0), (2, BROKEN), (3, 1))
        assert broken.error == "the media encoder failed: RuntimeError: this one is broken"
        assert_is_right(before, tiny_reference, 1, 0)
        assert_is_right(after, tiny_reference, 3, 1)


def test_a_file_is_decoded_once_for_each_set_of_options():
    class Processor:
        def __init__(self):
            self.placeholders = {"image": Placeholder("image", "#")}
            self.options_type = msgspec.defstruct("Options", [("size", int, 1)])
            self.calls = []

        def prepare(self, media, options, _config):
            self.calls.append((media.data, options.size))
            return Prepared("##", [Piece("image", np.zeros(4), 2)])

    def encode(text):
        return list(text.encode())

    expander = Expander(processor := Processor(), encode, 100, ServerConfig())
    requests = [(b"a", {}), (b"a", {"size": 1}), (b"a", {"size": 2}), (b"b", {}), (b"a", {})]
    inserts = [expander.expand("x#", chat(part("image", data)), options, encode)[1][0] for data, options in requests]
    assert processor.calls == [(b"a", 1), (b"a", 2), (b"b", 1)]
    digests = [insert.digest for insert in inserts]
    assert [digests.index(digest) for digest in digests] == [0, 0, 2, 3, 0]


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
