"""A tiny checkpoint for any type of encoder-decoder that reads and writes text, and a trial of it in a server."""

import contextlib
import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForSeq2SeqLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from omni import Capture
from omni.program.sites import ENCODER, split_site
from tests.model_types import Trial, load_reference, small_fields
from tests.servers import map_until_preempted, serve_in_thread
from tests.tiny_models import assert_rows_match, byte_tokenizer

ENCODER_DECODER_TYPES = sorted(
    name
    for name in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    if getattr(CONFIG_MAPPING[name], "is_encoder_decoder", False)
)
CRAMPED = {"device": "cpu", "max_num_batched_tokens": 24, "kv_cache_tokens": 176, "max_num_seqs": 8}
START = 257

_SIZES = {  # the halves differ in depth, so that neither can pass for the other
    **dict.fromkeys(("encoder_layers", "num_layers"), 3),
    **dict.fromkeys(("decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "d_ff"), 128),
    **dict.fromkeys(("num_sparse_encoder_layers", "num_sparse_decoder_layers"), 1),
    **{"d_kv": 8, "decoder_vocab_size": 259, "cross_attention_hidden_size": 64, "forced_eos_token_id": None},
}
# A block's modules, by the names that T5, BART and T5Gemma give them. The server finds them by what they do.
_ATTENTION, _CROSS = (
    "layer.0.SelfAttention self_attn",
    "layer.1.EncDecAttention encoder_attn cross_attn cross_attention",
)
_MLP = "layer.2.DenseReluDense layer.1.DenseReluDense mlp ffn"


@torch.no_grad()
def save_tiny_encoder_decoder(model_type, folder, **overrides):
    """Raises unless transformers itself runs the result, with its cache as without."""
    kind = CONFIG_MAPPING[model_type]
    fields = small_fields(kind()) | {name: size for name, size in _SIZES.items() if name in kind().to_dict()}
    for half in (fields.get(name, {}) for name in ("encoder", "decoder")):
        half.update({"cross_attention_hidden_size": 64} if half else {})
    config = kind(**fields | {"decoder_start_token_id": START} | overrides)
    with torch.device("meta"):
        assert AutoModelForSeq2SeqLM.from_config(config).num_parameters() < 10**7, "it is still large"
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:  # T5 leaves the scale of its scores to its queries' weights
            weight.normal_(std=weight.shape[-1] ** -0.5 / (3 if name.endswith(".q.weight") else 1))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(std=0.2)
    model.generation_config = GenerationConfig(decoder_start_token_id=START)
    source = torch.randint(3, 250, (1, 20))
    cached = model.generate(source, attention_mask=torch.ones_like(source), max_new_tokens=4, do_sample=False)
    whole = model(source, decoder_input_ids=cached[:, :-1], use_cache=False).logits
    assert whole[0].argmax(dim=1).equal(cached[0, 1:]), "its own cache changes its tokens"
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def _part(holder, names):
    parts = dict(holder.named_modules()) if holder is not None else {}
    return next((parts[name] for name in names.split() if name in parts), None)


def _places(block):
    """Each kind of site, as a module and its side."""
    attention, cross, mlp = _part(block, _ATTENTION), _part(block, _CROSS), _part(block, _MLP)
    first, last = (block.fc1, block.fc2) if hasattr(block, "fc1") else (mlp, mlp)
    is_post_norm = hasattr(block, "fc1") and not _is_pre_norm(block)
    before_mlp = "layer.1 pre_feedforward_layernorm ff_layer_norm ffn_layer_norm final_layer_norm"
    places = {
        "attn_in": (attention, "input"),
        "z": (_part(attention, "o out_proj o_proj"), "input"),
        "attn_out": (attention, "output"),
        "attn_out_post": (_part(block, "post_self_attn_layernorm") or attention, "output"),
        "resid_mid": (_part(block, "self_attn_layer_norm" if is_post_norm else before_mlp), "input"),
        "cross_attn_out": (_part(block, "post_cross_attn_layernorm") or cross, "output"),
        "mlp_in": (first, "input"),
        "mlp_act": (_part(mlp or block, "wo fc2 down_proj"), "input"),
        "mlp_out": (last, "output"),
        "mlp_out_post": (_part(block, "post_feedforward_layernorm") or last, "output"),
    }
    return {kind: place for kind, place in places.items() if place[0] is not None}


def _is_pre_norm(block):
    return not type(block).__name__.startswith(("Bart", "Marian", "PLBart", "BlenderbotSmall", "Mvp"))


@torch.no_grad()
def run_hooked(model, source, token_ids, edits=None, paths=()):
    """The rows of both halves' layers and sites, and "logits". `edits` has functions that change a site's rows.

    It patches the family's attention, so a server in this process must be idle meanwhile.
    """
    seen, edits, attending = {}, edits or {}, {}

    def visit(site, tensor, axis=1):
        axis = 0 if tensor.ndim == 2 else axis
        moved = tensor.movedim(axis, 0)
        seen[site] = edits.get(site, torch.clone)(moved.reshape(len(moved), -1))
        return seen[site].reshape(moved.shape).movedim(0, axis).clone()

    def on_input(site, _, args, kwargs):
        if args:
            return (visit(site, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": visit(site, kwargs["hidden_states"])}

    def on_output(site, _, __, output):
        if isinstance(output, dict):
            output.last_hidden_state = visit(site, output.last_hidden_state)
            return output
        return visit(site, output) if isinstance(output, torch.Tensor) else (visit(site, output[0]), *output[1:])

    def attend(eager, module, *args, **kwargs):
        names = attending.get(module, ())
        return eager(module, *map(partial(visit, axis=2), names, args), *args[len(names) :], **kwargs)

    with contextlib.ExitStack() as hooks:

        def hook(site, module, side):
            if side == "input":
                hooks.enter_context(module.register_forward_pre_hook(partial(on_input, site), with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_hook(partial(on_output, site)))

        for path in paths:
            half = model.get_encoder() if path.startswith(ENCODER) else model
            hook(path, half.get_submodule(path.removeprefix(ENCODER)), "output")
        for prefix, half in (ENCODER, model.get_encoder()), ("", model.get_decoder()):
            blocks = _part(half, "block layers")
            for index, block in enumerate(blocks):
                hook(f"{prefix}{index}" if prefix else index, block, "input")
                attending[_part(block, _ATTENTION)] = [f"{prefix}{kind}.{index}" for kind in ("q", "k", "value")]
                for kind, place in _places(block).items():
                    hook(f"{prefix}{kind}.{index}", *place)
                hook(f"{prefix}resid_post.{index}", block, "output")
            hook(f"{prefix}{len(blocks)}" if prefix else len(blocks), blocks[-1], "output")
            hook(f"{prefix}final", half, "output")
        family = sys.modules[type(blocks[0]).__module__]
        eager = family.eager_attention_forward
        hooks.enter_context(mock.patch.object(family, "eager_attention_forward", partial(attend, eager)))
        logits = model(torch.as_tensor(source)[None], decoder_input_ids=torch.tensor([token_ids]), use_cache=False)
    seen |= {f"resid_pre.{site}": rows for site, rows in seen.items() if isinstance(site, int)}
    return {site: rows.numpy() for site, rows in (seen | {"logits": logits.logits[0]}).items()}


def expected_for(model, result, edits=None, features=None):
    paths = [site for site in map(str, result.hidden) if _is_path(site.removeprefix(ENCODER))]
    source = result.encoder_token_ids if features is None else features
    return run_hooked(model, source, result.prompt_token_ids + result.token_ids[:-1], edits, paths)


def _is_path(name):
    return not (name.isdigit() or name in ("final", "logits") or split_site(name))


def assert_like_transformers(result, model, edits=None):
    """`result` is greedy, and has every position of its sites."""
    expected = expected_for(model, result, edits)
    for site, rows in result.hidden.items():
        try:
            assert result.positions.tolist() == list(range(len(expected[site])))
            assert_rows_match(rows, expected[site])
        except AssertionError as error:
            raise AssertionError(f"{site}: {error}") from None
    predicted = expected["logits"][len(result.prompt_token_ids) - 1 :].argmax(axis=1).tolist()
    assert result.token_ids == predicted[: len(result.token_ids)]


def layers_of(info):
    """Each half's."""
    encoders, decoders = ([*range(half.num_layers + 1), "final"] for half in (info.encoder, info))
    return [f"{ENCODER}{layer}" for layer in encoders], decoders


def try_encoder_decoder_in_server(folder, **settings):
    """Eight requests at once, on six sources, in a small cache. Raises `AssertionError` if one is wrong."""
    rng = random.Random(0)
    stem = rng.choices(range(3, 250), k=40)
    sources = [stem[:count] for count in (33, 33, 1, 16, 40, 17, 33, 23)]
    reference = load_reference(folder)
    with serve_in_thread(model=str(folder), allow_load=True, **CRAMPED | settings) as client:
        info = client.info()
        requests = [{"prompt": each, "capture": Capture(layers_of(info)[at % 2])} for at, each in enumerate(sources)]
        requests[3]["decoder_prompt"] = stem[:30]
        results = map_until_preempted(client, requests, max_tokens=20, ignore_eos=True)
        stats = client.stats()
        for half in True, False:
            capture = Capture([site for site in info.sites if site.startswith(ENCODER) == half])
            for _ in "cold", "cached":
                results.append(client.generate(stem, decoder_prompt=stem[:17], max_tokens=2, capture=capture))
        for result in results:
            assert_like_transformers(result, reference)
        _check_update(client, folder, stem)
    kinds = {
        ENCODER * site.startswith(ENCODER) + parts[0]
        for site in info.sites
        if (parts := split_site(site.removeprefix(ENCODER)))
    }
    return Trial(info.implementation, stats.preemptions, stats.cached_tokens, kinds)


def _check_update(client, folder, source):
    """An update with another folder equals loading that folder."""
    with tempfile.TemporaryDirectory() as scratch:
        other = shutil.copytree(folder, Path(scratch) / "other")
        tensors, generator = load_file(other / "model.safetensors"), torch.Generator().manual_seed(0)
        changed = {
            name: each * (1 + 0.2 * torch.randn(each.shape, generator=generator)) for name, each in tensors.items()
        }
        save_file(changed, other / "model.safetensors", {"format": "pt"})
        client.update_weights(other)
        result = client.generate(source, max_tokens=3, ignore_eos=True, capture=Capture(["final", "logits"]))
        assert_like_transformers(result, load_reference(other))
