"""`StateDataset` in torch's own `DataLoader`. The fake model's rows tell every prefix from every other."""

import itertools
import json
import random
import traceback
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from omni import Capture, Engine, PromptTooLongError, UnavailableError
from omni.data import StateDataset
from tests.gradients.support import asking

CAPTURE = Capture([1, "final"])
SMALL = {"batch_size": 16, "buffer_mb": 0.02}  # four batches
_RANDOM = random.Random(0)
TEXTS = ["".join(_RANDOM.choices("abcdef", k=_RANDOM.choice([0, 1, 7, 30, 150]))) for _ in range(60)]

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def server():
    with Engine(backend="fake", max_model_len=200) as engine:
        yield engine


def dataset_on(server, prompts=TEXTS, capture=CAPTURE, **settings):
    return StateDataset(server.address, prompts, capture, **SMALL | settings)


def read(dataset, num_workers=0, limit=None, loader=None):
    batches = []
    loader = DataLoader(dataset, batch_size=None, num_workers=num_workers) if loader is None else loader
    try:
        for batch in itertools.islice(loader, limit):
            dataset.advance(batch)
            batches.append(batch)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # if the collector frees torch's iterator, each worker takes 5 s
        raise
    return batches


def places_in(batches):
    return [
        place for each in batches for place in zip(each.prompt_indices.tolist(), each.positions.tolist(), strict=True)
    ]


def every_place(skip=0):
    return [(index, position) for index, text in enumerate(TEXTS) for position in range(skip, len(text))]


@pytest.mark.parametrize(("world_size", "num_workers"), [(1, 0), (1, 2), (2, 3)])
def test_an_epoch_has_each_row_once_with_its_own_labels(server, world_size, num_workers):
    shares = [dataset_on(server, rank=rank, world_size=world_size, skip_tokens=1) for rank in range(world_size)]
    batches = [batch for share in shares for batch in read(share, num_workers)]
    assert sorted(places_in(batches)) == every_place(skip=1)
    assert sum(len(batch.positions) < 16 for batch in batches) <= world_size * max(1, num_workers)
    whole = {text: server.generate(text, max_tokens=0, capture=CAPTURE).hidden for text in filter(None, TEXTS)}
    for batch in batches:
        places = places_in([batch])
        assert batch.token_ids.tolist() == [ord(TEXTS[index][position]) for index, position in places]
        for layer, rows in batch.hidden.items():
            assert np.array_equal(rows, [whole[TEXTS[index]][layer][position] for index, position in places])


def test_the_order_is_shuffled_and_follows_the_seed_and_the_epoch(server):
    def order(seed, epoch):
        dataset = dataset_on(server, seed=seed, buffer_mb=0.2)
        dataset.set_epoch(epoch)
        return places_in(read(dataset))

    first = order(0, 0)
    assert first == order(0, 0) and len({tuple(each) for each in (first, order(1, 0), order(0, 1))}) == 3
    assert np.mean([one[0] == other[0] for one, other in itertools.pairwise(first)]) < 0.3


@pytest.mark.parametrize(
    ("num_workers", "options"), [(0, {"max_tokens": 5, "temperature": 1, "logit_bias": {97: 2}}), (2, {})]
)
def test_resumes_give_the_batches_of_a_run_that_never_stopped(server, num_workers, options):
    """They fall inside buffers and at their ends, inside long prompts, and after a worker's last batch."""
    expected = read(dataset_on(server, **options), num_workers)
    batches, state = [], None
    for limit in (1, 3, 4, 1, 8, 29, len(expected) - 47, None, None):
        dataset = dataset_on(server, **options)
        if state is not None:
            dataset.load_state_dict(json.loads(state))
        batches += read(dataset, num_workers, limit)
        state = json.dumps(dataset.state_dict())
    assert places_in(batches) == places_in(expected)
    assert all(torch.equal(one.hidden[1], other.hidden[1]) for one, other in zip(batches, expected, strict=True))


def test_workers_that_persist_start_each_epoch_afresh(server):
    first = dataset_on(server)
    done = read(first, 2, limit=9)
    dataset = dataset_on(server)
    dataset.load_state_dict(first.state_dict())
    loader, epochs = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        epochs.append(places_in(read(dataset, loader=loader)))
    assert sorted(places_in(done) + epochs[0]) == sorted(epochs[1]) == every_place()


def test_a_pass_goes_on_from_the_batches_that_were_used_and_never_repeats_an_epochs_tail(server):
    dataset = dataset_on(server, [{"prompt": text} for text in TEXTS])
    batches = read(dataset, 2, limit=5)
    next(iter(DataLoader(dataset, batch_size=None, num_workers=2)))
    assert sorted(places_in(batches + read(dataset, 2))) == every_place()
    dataset.set_epoch(0)
    with pytest.raises(RuntimeError, match=r"call set_epoch\(1\)"):
        read(dataset, 2)


def test_an_epoch_never_mixes_two_sets_of_weights(server):
    dataset = dataset_on(server)
    read(dataset, limit=1)
    dataset.load_state_dict(dataset.state_dict() | {"weights_id": "earlier"})
    with pytest.raises(UnavailableError, match="came from the weights earlier, and now from fake"):
        read(dataset)


def test_a_state_of_version_1_goes_on_where_it_stopped(server):
    dataset = dataset_on(server)
    digests = {"prompts": "ed3482ddee9c79fff1b365c3075b2cd5", "options": "ad01bb1633fcfbf3fd13ff2b2027fdb6"}
    recipe = digests | SMALL | {"seed": 0, "skip_tokens": 0, "rank": 0, "world_size": 1}
    place = {"epoch": 0, "cursors": {"0": [7, 23, 2]}, "num_workers": 1, "next_worker": 0, "weights_id": "fake" * 8}
    dataset.load_state_dict({"version": 1, "recipe": recipe, **place})
    assert places_in(read(dataset, limit=1))[:3] == [(51, 0), (51, 16), (51, 40)]


def test_a_resume_that_would_lose_or_repeat_rows_is_refused(server):
    dataset = dataset_on(server)
    next(iter(dataset))
    with pytest.raises(RuntimeError, match="call advance"):
        dataset.state_dict()
    read(dataset, 2, limit=3)
    state = dataset.state_dict()
    for name, settings in {
        "seed": {"seed": 1},
        "prompts": {"prompts": TEXTS[::-1]},
        "options": {"capture": Capture(1)},
    }.items():
        with pytest.raises(ValueError, match=f"saved with other {name},"):
            dataset_on(server, **settings).load_state_dict(state)
    dataset.load_state_dict(state)
    with pytest.raises(ValueError, match="began with 2 workers"):
        read(dataset)


def test_memory_follows_the_buffer_and_not_the_corpus(server):
    dataset = dataset_on(server, [f"{index:150}" for index in range(1000)], batch_size=256, buffer_mb=1)
    tracemalloc.start()
    try:
        num_bytes = sum(rows.nbytes for batch in dataset for rows in batch.hidden.values())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert num_bytes == 1000 * 150 * 2 * 32 * 4 and peak < num_bytes / 6


def test_it_reads_a_column_of_datasets_in_spawned_workers_in_bfloat16(server):
    column = datasets.Dataset.from_dict({"text": TEXTS})["text"]
    dataset = dataset_on(server, column, Capture(1, dtype="bfloat16"))
    batches = read(dataset, loader=DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn"))
    assert sorted(places_in(batches)) == every_place() and batches[0].hidden[1].dtype == torch.bfloat16


def test_a_corpus_that_cannot_be_served_is_refused_with_the_cause(server):
    streamed = datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()
    for prompts in "corpus.txt", iter(TEXTS), streamed, streamed["text"]:
        with pytest.raises(TypeError, match="can't share by index"):
            dataset_on(server, prompts)
    with pytest.raises(PromptTooLongError, match=r"prompts\[1\]: 300 prompt tokens .* truncate_prompt_tokens"):
        read(dataset_on(server, ["a", "b" * 300]), num_workers=1)
    assert len(places_in(read(dataset_on(server, ["a", "b" * 300], truncate_prompt_tokens=-1)))) == 201


def test_each_row_keeps_its_gradient_through_the_shuffle_and_within_the_buffer(tiny):
    texts, asked = [text for text in TEXTS if 0 < len(text) <= 30][:12], asking([1, "final"])
    batches = read(dataset_on(tiny, texts, **asked | {"buffer_mb": 0.04}))
    expected = list(tiny.map(texts, max_tokens=0, **asked))
    places = places_in(batches)
    assert len(places) == sum(map(len, texts))
    for layer in 1, "final":
        wanted = [expected[index].gradients[layer][position] for index, position in places]
        np.testing.assert_array_equal(torch.cat([batch.gradients[layer] for batch in batches]), wanted)
    assert [batch.cursor.num_batches for batch in batches[:2]] == [1, 0]  # states alone would fill it with four
