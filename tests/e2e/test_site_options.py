"""Sites beside the other options: names, heads, reductions, watches, the state cache and HTTP."""

import asyncio

import numpy as np
import pytest

from omni import AsyncClient, Capture, RequestError, Steer
from omni.client.chunks import join_chunks
from tests.hooked_sites import run_hooked
from tests.http.support import array_in, gateway_for
from tests.model_types import load_reference
from tests.tiny_models import assert_rows_match

PROMPT = list(range(10, 80))
SITES = ["mlp_act.1", 2, "k.0", "final"]
CHAT = [
    {"role": "user", "content": "Is the assistant in Paris?"},
    {"role": "assistant", "content": "Oui, à Paris."},
    {"role": "user", "content": "Sure?"},
]


@pytest.fixture(scope="module")
def expected(tiny_llama, tiny_reference):
    return run_hooked(load_reference(tiny_llama), PROMPT)[0] | tiny_reference.states(PROMPT)


def captured(client, *args, **options):
    return client.generate(PROMPT, max_tokens=0, capture=Capture(*args, **options)).hidden


def test_sites_of_several_widths_reach_a_stream_a_watch_and_http(tiny, expected):
    with tiny.watch(Capture(SITES[::-1]), lossless=True) as watch:
        streamed = join_chunks(tiny.stream(PROMPT, max_tokens=0, capture=Capture(SITES)))
        watched = [next(watch)]
        while not watched[-1].finish_reason:
            watched.append(next(watch))
    with gateway_for(tiny) as http:
        body = {"prompt": PROMPT, "max_tokens": 0, "capture": {"layers": SITES}}
        layers = http.post("/v1/completions", **body)["choices"][0]["hidden_states"]["layers"]
    for site in SITES:
        for rows in streamed.hidden[site], join_chunks(watched).hidden[site], array_in(layers[str(site)]):
            assert_rows_match(rows, expected[site])


def test_the_state_cache_serves_any_heads_of_a_site_that_it_holds(tiny, expected):
    def computed(*args, **options):
        before = tiny.stats().computed_tokens
        hidden = tiny.generate(PROMPT, max_tokens=0, capture=Capture(*args, **options), cache_salt="heads").hidden
        return tiny.stats().computed_tokens - before, hidden

    assert computed(["z.2", "mlp_act.2"])[0] == 70
    count, hidden = computed(["mlp_act.2", "z.2"], heads=[3, 1])
    assert count == 70 % 16
    assert_rows_match(hidden["z.2"], expected["z.2"].reshape(70, 4, -1)[:, [3, 1]].reshape(70, -1))
    assert_rows_match(hidden["mlp_act.2"], expected["mlp_act.2"])
    assert computed(["q.2"])[0] == 70


def test_pooling_projection_dtypes_and_the_lens(tiny, expected):
    for site, rows in captured(tiny, SITES, pool="mean").items():
        assert_rows_match(rows, expected[site].mean(axis=0, keepdims=True))
    matrix = np.random.default_rng(0).normal(size=(tiny.info().sites["mlp_act.1"], 3))
    assert_rows_match(captured(tiny, "mlp_act.1", project=matrix)["mlp_act.1"], expected["mlp_act.1"] @ matrix)
    assert {rows.dtype.name for rows in captured(tiny, SITES, dtype="float16").values()} == {"float16"}
    norms = captured(tiny, ["mlp_out.1", 1], lens=2)["mlp_out.1"][:, -1]
    np.testing.assert_allclose(norms, np.linalg.norm(expected["mlp_out.1"], axis=1), rtol=1e-4)


def test_transformer_lens_names(tiny, expected):
    names = {
        "hook_mlp_out": "mlp_out_post",
        "attn.hook_z": "z",
        "hook_resid_post": "resid_post",
        "attn.hook_rot_k": "k",
    }
    hidden = captured(tiny, [f"blocks.1.{hook}" for hook in names])
    for hook, kind in names.items():
        assert_rows_match(hidden[f"blocks.1.{hook}"], expected[f"{kind}.1"])
    assert_rows_match(captured(tiny, "hook_embed")["hook_embed"], expected[0])


def test_a_patch_of_some_heads_takes_their_columns_or_the_whole_site(tiny, expected):
    other = [*PROMPT[::-1]]
    for heads in [1], None:
        source = tiny.generate(other, max_tokens=0, capture=Capture("z.1", heads=heads))
        steer = Steer.patch(source, "z.1", heads=[1])
        rows = tiny.generate(PROMPT, max_tokens=0, capture=Capture("z.1"), steer=steer).hidden["z.1"]
        wanted = expected["z.1"].copy()
        wanted[:, 16:32] = source.hidden["z.1"] if heads else source.hidden["z.1"][:, 16:32]
        assert_rows_match(rows, wanted)


@pytest.mark.parametrize(
    ("site", "held", "chosen"),
    [
        ("z.1", [3, 1], [1, 3]),
        ("z.1", [3, 1], None),
        ("z.1", [3, 2, 0, 1], None),
        ("z.1", None, [3, 2, 0, 1]),
        ("q.1", [2, 0, 3], [3, 2]),
        ("blocks.1.attn.hook_v", [1, 0], None),
    ],
)
def test_a_patch_puts_each_head_back_in_its_own_place(tiny, site, held, chosen):
    def by_head(prompt, **options):
        rows = tiny.generate(prompt, max_tokens=0, capture=Capture(site), **options).hidden[site]
        return rows.reshape(len(prompt), -1, 16)

    other, asked = PROMPT[::-1], {"max_tokens": 0, "capture": Capture([site, "mlp_act.1"], heads=held)}
    wanted = by_head(PROMPT)
    wanted[:, chosen or held] = by_head(other)[:, chosen or held]
    for source in tiny.generate(other, **asked), join_chunks(tiny.stream(other, **asked)):
        assert_rows_match(by_head(PROMPT, steer=Steer.patch(source, site, chosen)), wanted)
        assert Steer.patch(source, "mlp_act.1").heads is None


def test_a_patch_of_a_head_that_was_not_captured_is_refused(tiny):
    source = tiny.generate(PROMPT, max_tokens=0, capture=Capture("z.1", heads=[3, 1]))
    with pytest.raises(ValueError, match=r"head 0 is not in this result, which has the heads \[3, 1\]"):
        Steer.patch(source, "z.1", heads=[0, 1])


@pytest.mark.parametrize(
    ("capture", "words"),
    [
        (Capture("z.4"), "its blocks are 0 to 3"),
        (Capture("mlp_outs.1"), "did you mean 'mlp_out.1'"),
        (Capture("router_logits.1"), "found and verified in that block"),
        (Capture("blocks.1.attn.hook_q"), "no exact equal here: the nearest is q.K"),
        (Capture("blocks.1.mlp.hook_pre"), "no exact equal here: .* --implementation batched"),
        (Capture("hook_pos_embed"), "no exact equal"),
        (Capture("k.1", heads=[2]), "heads 0 to 1"),
        (Capture("z.1", heads=[1, 1]), "named once"),
        (Capture("z.1", heads=[]), "heads is"),
        (Capture([1, "mlp_out.1"], heads=[0]), "heads applies to the sites q, k, value and z"),
        (Capture(SITES, project=np.ones((64, 2))), "one width"),
        (Capture("z.1", lens=1), "lens reads the stream"),
        (Capture(1, top_k=3), "top_k"),
    ],
)
def test_refusals_name_their_cause(tiny, capture, words):
    with pytest.raises(RequestError, match=words):
        tiny.generate(PROMPT, capture=capture)


def test_locate_finds_the_callers_words_and_not_the_templates(tiny, smollm):
    for client in tiny, smollm:
        for prompt, text in (CHAT, "assistant"), (CHAT, "à Paris"), ("one two one", "ne"), (CHAT, " Paris?"):
            token_ids, positions = client.tokenize(prompt), client.locate(prompt, text)
            assert text in client.detokenize([token_ids[at] for at in positions])
            assert all(
                text not in client.detokenize([token_ids[at] for at in part])
                for part in (positions[1:], positions[:-1])
            )
        before = client.detokenize(client.tokenize(CHAT)[: client.locate(CHAT, "assistant")[0]])
        assert before.rstrip().endswith("Is the")
        with pytest.raises(RequestError, match="not in the prompt"):
            client.locate(CHAT, "London")


def test_the_assistants_positions_are_its_turns_and_the_reply(tiny):
    options = {"max_tokens": 3, "ignore_eos": True}
    with tiny.watch(Capture(0, "assistant"), lossless=True) as watch:
        plain = tiny.generate(CHAT, capture=Capture(1), **options)
        watched = [next(watch)]
        while not watched[-1].finish_reason:
            watched.append(next(watch))
    steer = Steer(1, np.ones(64), positions="assistant")
    result = tiny.generate(CHAT, capture=Capture(1, "assistant"), steer=steer, **options)
    length, positions = len(result.prompt_token_ids), result.positions.tolist()
    assert positions == join_chunks(watched).positions.tolist() and positions[-2:] == [length, length + 1]
    assert tiny.detokenize([result.prompt_token_ids[at] for at in positions[:-2]]) == "Oui, à Paris.<|im_end|>\n"
    assert_rows_match(result.hidden[1][:1], plain.hidden[1][positions[:1]] + 1)
    cut = tiny.generate(CHAT, capture=Capture(1, "assistant"), truncate_prompt_tokens=length - 5, **options)
    assert cut.positions.tolist() == [at - 5 for at in positions]
    with pytest.raises(RequestError, match="up to 256 turns"):
        tiny.generate(
            [{"role": "assistant", "content": ""}] * 257, capture=Capture(1, "assistant"), truncate_prompt_tokens=9
        )


def test_the_async_client_has_the_same_methods(tiny):
    async def ask():
        async with AsyncClient(tiny.address) as client:
            return await client.attention(PROMPT, 1), await client.locate("abc", "bc")

    weights, positions = asyncio.run(ask())
    np.testing.assert_allclose(weights[1], tiny.attention(PROMPT, [1])[1], atol=1e-5)
    assert positions == [1, 2]


def test_the_prefix_cache_tells_the_order_of_steers_apart(tiny):
    steers = [Steer(1, np.ones(64), mode="replace"), Steer(1, np.arange(64), positions=range(16, 32))]
    for order, row in (steers, 1 + np.arange(64)), (steers[::-1], np.ones(64)):
        assert_rows_match(tiny.generate(PROMPT, max_tokens=0, capture=Capture(1), steer=order).hidden[1][20], row)


def test_every_head_out_of_order_is_refused_since_the_vector_could_be_in_either(tiny):
    with pytest.raises(RequestError, match="out of order"):
        tiny.generate(PROMPT, steer=Steer("z.0", np.ones(64), heads=[3, 2, 1, 0]))
