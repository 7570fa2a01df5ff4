"""Our bridge, against TransformerLens's own on the same checkpoint."""

import re

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.driver_protocol import validate_driver
from transformer_lens.model_bridge.sources.vllm.intervention_specs import SUPPORTED_OPS

from omni.interop.transformer_lens import boot
from tests.servers import ROOT, serve_in_thread
from tests.tiny_models import assert_rows_match, save_tiny_model

GPT2 = "openai-community/gpt2"
TEXTS = ["When John and Mary went to the shops, John gave the bag to", "The Eiffel Tower is in"]
TOKENS = torch.randint(0, 256, (2, 9), generator=torch.Generator().manual_seed(0))
STREAM, HEADS = "blocks.2.hook_resid_pre", "blocks.1.attn.hook_z"
COMMON_HOOKS = [
    *("hook_resid_pre", "attn.hook_in", "attn.hook_v", "attn.hook_pattern", "attn.hook_z", "hook_attn_out"),
    *("hook_resid_mid", "mlp.hook_in", "mlp.hook_post", "hook_mlp_out", "hook_resid_post"),
]


@pytest.fixture(scope="module")
def gpt2():
    with serve_in_thread(model=GPT2, device="cpu") as server, boot(server.address) as bridge:
        yield bridge, TransformerBridge.boot_transformers(GPT2, device="cpu"), server.address


@pytest.fixture(scope="module")
def llama(tiny):
    assert tiny.info().implementation == "tuned"
    with boot(tiny.address) as bridge:
        yield bridge


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def assert_runs_match(ours, theirs):
    (output, cache), (expected_output, expected_cache) = ours, theirs
    assert_rows_match(output, expected_output)
    assert len(cache) > 0
    for name in cache:
        assert_rows_match(cache[name], expected_cache[name])


def as_function(spec):
    """The hook that a script would write for a declared edit."""

    def hook(rows, hook):
        rows, chosen = rows.clone(), torch.as_tensor(spec.get("pos", range(rows.shape[1]))).reshape(-1)
        kept = {"suppress": 0, "set": 0, "add": 1, "scale": spec.get("factor")}[spec["op"]]
        rows[:, chosen] = rows[:, chosen] * kept + spec.get("value", 0)
        return rows

    return hook


def assert_edits_match(bridge, local, edits, tokens=TOKENS):
    with local.hooks([(name, as_function(spec)) for name, spec in edits.items()]):
        expected = local.run_with_cache(tokens)
    assert not torch.allclose(expected[0], local(tokens), atol=1e-3)
    assert_runs_match(bridge.run_with_cache(tokens, intervene=edits), expected)


def editable_hooks(bridge):
    names = (name for name in bridge._driver.supported_hook_points if not re.match(r"blocks\.(?!1\.)", name))
    return sorted(name for name in names if not name.endswith(("hook_pattern", "ln2.hook_in")))


def test_the_driver_passes_validation(gpt2, llama):
    for bridge in gpt2[0], llama:
        validate_driver(bridge._driver, after_bridge_construction=True)


def test_the_cache_equals_transformer_lenses_own_on_gpt2(gpt2):
    bridge, local, _ = gpt2
    ours = bridge.run_with_cache(TEXTS)
    assert_runs_match(ours, local.run_with_cache(TEXTS))
    in_blocks = [*COMMON_HOOKS, "attn.hook_q", "attn.hook_k", "mlp.hook_pre"]
    expected = {f"blocks.{block}.{name}" for block in range(12) for name in in_blocks}
    assert expected | {"hook_embed", "hook_pos_embed", "unembed.hook_in"} <= set(ours[1]) == set(bridge.hook_dict)
    assert_rows_match(ours[1].decompose_resid().sum(0), ours[1]["resid_post", -1])


def test_the_cache_equals_transformer_lenses_own_on_a_tuned_llama(llama, local_llama):
    ours = llama.run_with_cache(TOKENS)
    assert_runs_match(ours, local_llama.run_with_cache(TOKENS))
    in_blocks = [*COMMON_HOOKS, "attn.hook_rot_q", "attn.hook_rot_k"]
    assert {"hook_embed", *(f"blocks.3.{name}" for name in in_blocks)} <= set(ours[1])


def test_an_edit_at_each_hook_of_gpt2_equals_a_hook_function(gpt2):
    bridge, local, _ = gpt2
    tokens, names = TOKENS[:1, :4], editable_hooks(bridge)
    _, cache = bridge.run_with_cache(tokens, names_filter=names)
    edits = {name: {"op": "add", "value": noise(*cache[name].shape[2:]), "pos": 2} for name in names}
    assert len(edits) == 15
    assert_edits_match(bridge, local, edits, tokens)


@pytest.mark.parametrize("op", sorted(SUPPORTED_OPS))
def test_each_op_at_each_hook_equals_a_hook_function(llama, local_llama, op):
    _, cache = llama.run_with_cache(TOKENS)
    for name in editable_hooks(llama):
        vector = {"value": noise(*cache[name].shape[2:])}
        operand = {"suppress": {}, "scale": {"factor": -1.5}, "add": vector, "set": vector}[op]
        assert_edits_match(llama, local_llama, {name: {"op": op, "pos": [5, 2], **operand}})


@pytest.mark.parametrize(
    "edits",
    [
        {STREAM: {"op": "add", "value": 0.5}},
        {STREAM: {"op": "scale", "factor": 2}, "blocks.0.hook_mlp_out": {"op": "scale", "factor": 0.5}},
        {STREAM: {"op": "set", "value": noise(64), "pos": -1}},
        {STREAM: {"op": "set", "value": noise(3, 64), "pos": [6, 1, 3]}},
        {HEADS: {"op": "set", "value": noise(2, 9, 4, 16)}},
        {HEADS: {"op": "add", "value": noise(4, 1), "pos": torch.tensor([0, 4])}},
        {
            "blocks.3.hook_mlp_out": {"op": "scale", "factor": 3.0, "pos": [7, 4]},
            STREAM: {"op": "scale", "factor": -2.0},
            HEADS: {"op": "add", "value": 1.0, "pos": 1},
            "blocks.0.hook_attn_out": {"op": "scale", "factor": 0.25, "pos": 3},
        },
    ],
    ids=["a number", "two scales", "from the end", "a row each", "a whole batch", "by head", "scales at own positions"],
)
def test_an_edit_takes_values_and_positions_in_each_form(llama, local_llama, edits):
    assert_edits_match(llama, local_llama, edits)


def test_a_value_may_have_its_heads_side_by_side(llama):
    flat, split = (llama(TOKENS, intervene={HEADS: {"op": "set", "value": v}}) for v in (noise(64), noise(4, 16)))
    assert torch.equal(flat, split)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (TEXTS[1], {"names_filter": STREAM}),
        (TEXTS[1], {"names_filter": [STREAM, HEADS], "prepend_bos": False, "remove_batch_dim": True}),
        (TEXTS, {"names_filter": lambda name: name.endswith(("hook_z", "hook_pattern")), "pos_slice": -1}),
        (TOKENS[0], {"names_filter": HEADS, "return_cache_object": False}),
        (TOKENS, {"names_filter": [HEADS, STREAM, "blocks.3.hook_mlp_out"], "stop_at_layer": 2}),
        (TOKENS, {"names_filter": ["hook_embed", HEADS], "stop_at_layer": -1}),
    ],
)
def test_run_with_cache_takes_what_a_local_bridge_does(llama, local_llama, prompt, options):
    ours, theirs = llama.run_with_cache(prompt, **options), local_llama.run_with_cache(prompt, **options)
    assert (type(ours[1]), set(ours[1])) == (type(theirs[1]), set(theirs[1]))
    assert_runs_match(ours, theirs)


@pytest.mark.parametrize("prompt", [TEXTS[0], TEXTS, TOKENS])
def test_the_loss_equals_transformer_lenses_own(llama, local_llama, prompt):
    torch.testing.assert_close(llama(prompt, return_type="loss"), local_llama(prompt, return_type="loss"))
    for ours, theirs in zip(llama(prompt, "both", True), local_llama(prompt, "both", True), strict=True):
        assert_rows_match(ours, theirs)
    assert llama(prompt, return_type=None) is None


def test_masked_tokens_are_left_out_and_edits_keep_their_padded_positions(llama, local_llama):
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0, 0]])
    edits = {STREAM: {"op": "add", "value": noise(3, 64), "pos": [1, 4, 7]}, HEADS: {"op": "scale", "factor": 2}}
    logits, cache = llama.run_with_cache(TOKENS, attention_mask=mask, intervene=edits)
    with local_llama.hooks([(name, as_function(spec)) for name, spec in edits.items()]):
        expected, expected_cache = local_llama.run_with_cache(TOKENS, attention_mask=mask)
    assert_rows_match(logits[mask == 1], expected[mask == 1])
    assert_rows_match(*(each["pattern", 3].transpose(1, 2)[mask == 1] for each in (cache, expected_cache)))
    assert not logits[mask == 0].any()


def test_texts_that_are_padded_on_the_left_are_masked(llama, local_llama):
    ours, theirs = (bridge(TEXTS, "both", padding_side="left") for bridge in (llama, local_llama))
    assert_rows_match(ours[0][:, -10:], theirs[0][:, -10:])
    torch.testing.assert_close(ours[1], theirs[1])


def test_hook_functions_that_only_read_are_called_in_the_models_order(llama, local_llama):
    def calls_of(bridge):
        calls = []
        names = "blocks.3.hook_mlp_out", STREAM, HEADS, "blocks.0.attn.hook_pattern"
        bridge.run_with_hooks(TOKENS, [(name, lambda rows, hook: calls.append((hook.name, rows))) for name in names])
        return calls

    for (name, rows), (expected_name, expected) in zip(calls_of(llama), calls_of(local_llama), strict=True):
        assert name == expected_name
        assert_rows_match(rows, expected)


def zero_in_place(rows, hook):
    rows[:, -1] = 0


@pytest.mark.parametrize("function", [zero_in_place, lambda rows, hook: rows * 2])
def test_a_hook_function_that_edits_is_refused(llama, function):
    with pytest.raises(NotImplementedError, match=r"changed 'blocks.2.hook_in'.*intervene="):
        llama.run_with_hooks(TOKENS, [(STREAM, function)])
    with llama.hooks([(STREAM, function)]), pytest.raises(NotImplementedError, match=r"blocks.2.hook_in"):
        llama.run_with_cache(TOKENS)


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"names_filter": [STREAM, "blocks.9.hook_in"]}, KeyError, "no hook 'blocks.9.hook_in'"),
        ({"names_filter": [STREAM, "blocks.0.attn.hook_q"]}, NotImplementedError, "hook_q.*the nearest is q.K"),
        ({"names_filter": lambda name: name == "ln_final.hook_scale"}, NotImplementedError, "ln_final.hook_scale"),
        ({"names_filter": lambda name: False}, KeyError, "matches no hook"),
        ({"past_key_values": None}, TypeError, "past_key_values"),
        ({"max_new_tokens": 3}, NotImplementedError, "max_new_tokens is 3"),
        ({"start_at_layer": 1}, NotImplementedError, "start_at_layer"),
        ({"stop_at_layer": 5}, ValueError, "stop_at_layer is 5"),
        ({"incl_bwd": True}, NotImplementedError, "incl_bwd"),
        ({"attention_mask": torch.ones(2, 8)}, ValueError, r"shape \[2, 8\]"),
        ({"attention_mask": torch.arange(18).reshape(2, 9) % 2}, ValueError, "one run of 1s"),
        ({"intervene": {"hook_nothing": {"op": "suppress"}}}, KeyError, "hook_nothing"),
        ({"intervene": {STREAM: zero_in_place}}, NotImplementedError, f"'{STREAM}' is a Python function"),
        ({"intervene": {"blocks.0.attn.hook_pattern": {"op": "suppress"}}}, NotImplementedError, "hook_pattern"),
        ({"intervene": {"blocks.0.hook_resid_mid": {"op": "suppress"}}}, NotImplementedError, "only the MLP"),
        ({"intervene": {name: {"op": "suppress"} for name in (STREAM, "blocks.1.hook_out")}}, ValueError, "one site"),
        ({"intervene": {STREAM: {"op": "clamp"}}}, ValueError, "clamp"),
        ({"intervene": {STREAM: {"op": "add"}}}, ValueError, "takes.*'value'"),
        ({"intervene": {STREAM: {"op": "suppress", "positions": [1]}}}, ValueError, "'positions'"),
        ({"intervene": {STREAM: {"op": "suppress", "pos": 9}}}, ValueError, "pos has 9"),
        ({"intervene": {STREAM: {"op": "scale", "factor": [1, 2]}}}, ValueError, r"factor is \[1, 2\]"),
        ({"intervene": {HEADS: {"op": "add", "value": noise(5)}}}, ValueError, r"\[5\].*\[2, 9, 4, 16\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llama, options, error, named):
    with pytest.raises(error, match=named):
        llama.run_with_cache(TOKENS, **options)


def test_backward_hooks_embeddings_and_weights_are_refused(llama):
    with pytest.raises(NotImplementedError, match=r"'blocks.2.hook_in' has a backward hook"):
        llama.run_with_hooks(TOKENS, bwd_hooks=[(STREAM, zero_in_place)])
    with pytest.raises(ValueError, match=r"shape \[1, 3, 64\]"):
        llama(noise(1, 3, 64))
    with pytest.raises(AttributeError, match="no 'W_U'"):
        _ = llama.W_U


def test_a_server_that_renames_its_model_needs_the_checkpoint(tiny_llama, local_llama, tmp_path):
    with serve_in_thread(model=str(tiny_llama), device="cpu", served_model_name=str(tmp_path / "gone")) as server:
        with pytest.raises(ValueError, match=r"gone'.*as checkpoint"):
            boot(server.address)
        with pytest.raises(ValueError, match=r"\(2, 64\), and the server's model \(4, 64\)"):
            boot(server.address, checkpoint=save_tiny_model("llama", tmp_path, num_hidden_layers=2))
        with boot(server.address, checkpoint=tiny_llama) as bridge:
            assert_rows_match(bridge(TOKENS), local_llama(TOKENS))


def test_the_page_prints_what_it_shows(gpt2, capsys):
    page, names = (ROOT / "docs/transformer-lens.md").read_text().partition("## The Jacobian lens")[0], {}
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert len(examples) == page.count("```python") > 0
    for code, shown in examples:
        exec(code.replace("tcp://127.0.0.1:5555", gpt2[2]), names)
        assert capsys.readouterr().out == shown
    names["model"].close()
