import random

import ml_dtypes
import numpy as np
import pytest
import torch

from omni import Capture, RequestError, ServerError, Steer
from tests.tiny_models import assert_rows_match


@pytest.fixture
def prompt(request):
    """Twenty tokens that no other test has cached."""
    return random.Random(request.node.name).choices(range(256), k=20)


def generate(client, reference, prompt, capture, max_tokens=4):
    result = client.generate(prompt, max_tokens=max_tokens, ignore_eos=True, capture=capture)
    return result, reference.states(prompt + result.token_ids)


@pytest.mark.parametrize(
    ("options", "max_tokens", "expected"),
    [
        ({}, 4, range(23)),
        ({}, 0, range(20)),
        ({"include_last": True}, 4, range(24)),
        ({"positions": "prompt"}, 4, range(20)),
        ({"positions": "generated"}, 4, range(20, 23)),
        ({"positions": "generated"}, 1, []),
        ({"positions": "last_prompt"}, 4, [19]),
        ({"positions": "media"}, 4, []),
        ({"positions": [-500, 3, -1, 21, 500]}, 4, [3, 19, 21]),
        ({"positions": np.array([1, 2])}, 4, [1, 2]),
    ],
)
def test_positions_cold_and_warm(tiny, tiny_reference, prompt, options, max_tokens, expected):
    for _ in range(2):
        result, states = generate(tiny, tiny_reference, prompt, Capture([2], **options), max_tokens)
        assert result.positions.tolist() == list(expected)
        assert result.positions.dtype == np.int64
        assert_rows_match(result.hidden[2], states[2][list(expected)])


def test_a_repeated_prompt_hits_the_cache_and_another_layer_still_gets_every_row(tiny, tiny_reference, prompt):
    hits = []
    for layer in (1, 1, 3):
        before = tiny.stats().cached_tokens
        result, states = generate(tiny, tiny_reference, prompt, Capture([layer]), max_tokens=1)
        assert_rows_match(result.hidden[layer], states[layer][:20])
        hits.append(tiny.stats().cached_tokens - before)
    assert hits == [0, 16, 0]


def test_cache_salt_keeps_prompts_apart(tiny, prompt):
    before = tiny.stats().cached_tokens
    for salt in (None, "a", "b", "", "a"):
        tiny.generate(prompt, max_tokens=1, cache_salt=salt)
    assert tiny.stats().cached_tokens - before == 16


def test_layers_are_keyed_as_written(tiny, tiny_reference, prompt):
    last = tiny.info().num_layers
    result, states = generate(tiny, tiny_reference, prompt, Capture(["final", -1, "embed", 0]))
    assert list(result.hidden) == ["final", -1, "embed", 0]
    for written, layer in {"final": "final", -1: last, "embed": 0, 0: 0}.items():
        assert_rows_match(result.hidden[written], states[layer][:-1])


def test_every_chunk_has_every_key_and_writable_rows(tiny, prompt):
    chunks = list(
        tiny.stream(prompt, max_tokens=3, ignore_eos=True, capture=Capture([3, 1], "prompt"), metadata={"a": "b"})
    )
    assert [chunk.hidden[1].shape for chunk in chunks] == [(20, 64), (0, 64), (0, 64)]
    assert all(list(chunk.hidden) == [3, 1] and chunk.hidden[3].flags.writeable for chunk in chunks)
    assert [chunk.finish_reason for chunk in chunks] == [None, None, "length"]
    assert [(chunk.prompt_token_ids, chunk.metadata) for chunk in chunks[:2]] == [(prompt, {"a": "b"}), (None, None)]


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("width", [None, 5])
def test_pooling_and_projection_cold_and_warm(tiny, tiny_reference, prompt, pool, width):
    matrix = width and np.random.default_rng(0).normal(size=(64, width))
    for _ in range(2):
        result, states = generate(tiny, tiny_reference, prompt * 3, Capture([1, "final"], pool=pool, project=matrix))
        assert result.positions.tolist() == ([62] if pool else list(range(63)))
        for layer, rows in result.hidden.items():
            expected = states[layer][:-1].mean(axis=0, keepdims=True) if pool else states[layer][:-1]
            assert_rows_match(rows, expected @ matrix if width else expected)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_sixteen_bit_rows_are_the_float32_ones_rounded(tiny, prompt, name, dtype):
    wide, narrow = (tiny.generate(prompt, max_tokens=2, capture=Capture([2], dtype=each)) for each in (None, name))
    assert (wide.hidden[2].dtype, narrow.hidden[2].dtype) == (np.float32, dtype)
    assert (narrow.hidden[2] == wide.hidden[2].astype(dtype)).all()


@pytest.mark.parametrize("reduction", [{}, {"pool": "mean"}, {"project": np.ones((64, 1))}])
def test_a_state_too_large_for_float16_fails_the_request_as_its_own_fault(tiny, prompt, reduction):
    capture = Capture([2], dtype="float16", **reduction)
    with pytest.raises(ServerError, match=r'overflows float16.*"float32"') as caught:
        tiny.generate(prompt, max_tokens=2, capture=capture, steer=[Steer(2, np.full(64, 1e6))])
    assert isinstance(caught.value, RequestError)
    assert tiny.stats().running == 0


def test_the_lens_is_each_layer_through_the_final_norm_and_the_head(tiny, tiny_reference, prompt):
    model = tiny_reference.model
    for _ in range(2):
        result, states = generate(tiny, tiny_reference, prompt, Capture([1, "final"], lens=2))
        for layer, rows in result.hidden.items():
            state = torch.from_numpy(states[layer][:-1])
            with torch.no_grad():
                top = model.lm_head(state if layer == "final" else model.model.norm(state)).softmax(1).topk(2)
            assert rows[:, :2].tolist() == top.indices.tolist()
            np.testing.assert_allclose(rows[:, 2:], torch.cat([top.values, state.norm(dim=1)[:, None]], 1), rtol=1e-3)


def test_embed_is_the_mean_final_state_at_unit_length(tiny, tiny_reference, prompt):
    means = np.stack([tiny_reference.states(each)["final"].mean(axis=0) for each in (prompt, prompt[:3])])
    assert_rows_match(tiny.embed([prompt, prompt[:3]]), means / np.linalg.norm(means, axis=1, keepdims=True))


@pytest.mark.parametrize("positions", [[9, 2], [3, 3], [-1, -2], [-1, 0], [21, -1]])
def test_positions_that_would_mislabel_rows_are_refused(tiny, positions):
    prompt = list(range(40, 60))
    with pytest.raises(RequestError, match="list them in ascending order"):
        tiny.generate(prompt, max_tokens=4, capture=Capture([2], positions))
    pooled = tiny.generate(prompt, max_tokens=4, capture=Capture([2], positions, pool="mean"))
    assert pooled.hidden[2].shape == (1, 64)  # a mean has no order


def test_a_watch_must_list_positions_in_order_too(tiny):
    with pytest.raises(RequestError, match="2 after 9"):
        tiny.watch(Capture([2], [9, 2]), lossless=False)


def test_streams_of_one_prefix_each_own_their_rows(serve, tiny_llama):
    prompt, asked = [5 + index % 90 for index in range(200)], {"max_tokens": 1, "capture": Capture([0, 1, 2])}
    with serve(model=str(tiny_llama), device="cpu") as client:
        expected = client.generate(prompt, **asked).hidden[1]
        for stream in [client.stream(prompt, **asked) for _ in range(8)]:
            for chunk in stream:
                assert_rows_match(chunk.hidden[1], expected[chunk.positions])
                chunk.hidden[1][:] = 0
