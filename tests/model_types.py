"""A tiny checkpoint for any causal model type, made by shrinking its default config, and a trial of it in a server."""

import contextlib
import random
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from omni import Capture, Program
from omni.program.sites import split_site
from tests.hooked_sites import (
    autograd_gradients,
    by_block,
    is_like_autograd,
    routing_of,
    run_hooked,
    run_transformer_lens,
)
from tests.servers import map_until_preempted, serve_in_thread
from tests.tiny_models import assert_rows_match, byte_tokenizer

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys())

_DEPTH = 4
_DEPTH_FIELDS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks")
_FIELDS_BY_SIZE = {
    1: "first_k_dense_replace mamba_n_groups n_group n_groups n_shared_experts num_dense_layers topk_group",
    2: """linear_num_key_heads moe_k moe_topk num_experts_per_tok num_experts_per_token num_global_key_value_heads
        num_key_value_heads num_kv_heads num_kv_shared_layers top_k_experts""",
    4: """attention_heads index_n_heads linear_num_value_heads moe_num_experts n_head n_heads n_routed_experts
        num_attention_heads num_experts num_heads num_local_experts""",
    8: """chunk_size hidden_size_per_layer_input mamba_chunk_size mamba_d_state mamba_n_heads mamba_num_heads
        qk_rope_head_dim rotary_dim ssm_state_size state_size""",
    12: "attention_chunk_size attention_window_size sliding_window window_size",
    16: """global_head_dim head_dim index_head_dim kv_channels linear_key_head_dim linear_value_head_dim mamba_d_head
        mamba_head_dim qk_nope_head_dim v_head_dim""",
    32: """expert_ffn_hidden_size kv_lora_rank moe_intermediate_size moe_shared_expert_intermediate_size q_lora_rank
        shared_expert_intermediate_size shared_intermediate_size""",
    64: "attention_hidden_size d_model embed_dim hidden_size lru_width n_embd word_embed_proj_dim",
    128: "dff ffn_dim ffn_hidden_size intermediate_size intermediate_size_mlp mamba_d_ssm n_inner",
    259: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings max_seq_len n_positions",
}
_SIZES = {field: size for size, fields in _FIELDS_BY_SIZE.items() for field in fields.split()}
_SPECIAL_IDS = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
# These defaults lack a field that the model needs, or have no attention in their first four layers.
_MENDED = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": 2 * ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron": {"num_key_value_heads": 2},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"layer_types": 2 * ["conv", "full_attention"]} for name in ("lfm2", "lfm2_moe")},
}
_GEMMA4_SHARED = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
_GEMMA4_DENSE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GRANITE = {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "attention_multiplier": 0.125}
# Options that published checkpoints set, and that change what a block computes. A name is a type, a colon and a label.
VARIANTS = {
    "cohere:qk-norm": {"use_qk_norm": True},
    "deepseek_v2:lite": {"q_lora_rank": None, "first_k_dense_replace": 1},
    "falcon:alibi": {"alibi": True, "parallel_attn": False, "multi_query": False, "num_kv_heads": 4, "bias": True},
    "falcon:two-norms": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon_h1:multipliers": {
        **{"attention_out_multiplier": 0.9, "ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.24},
        **{"key_multiplier": 0.4, "mlp_multipliers": [0.9, 0.6], "embedding_multiplier": 5.7, "mamba_rms_norm": True},
    },
    "gemma4_text:shared-kv": _GEMMA4_SHARED,
    "gemma4_text:k-eq-v": _GEMMA4_DENSE,
    "gemma4_text:experts": _GEMMA4_DENSE | _GEMMA4_EXPERTS,
    "gemma4_unified_text:shared-kv": _GEMMA4_SHARED,
    "glm4_moe:qk-norm": {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "gpt2:scaled-by-layer": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "gpt_neox:sequential": {"use_parallel_residual": False},
    "granite:multipliers": _GRANITE,
    "granitemoe:multipliers": _GRANITE,
    "granitemoehybrid:dense": _GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "granitemoehybrid:multipliers": _GRANITE,
    "granitemoeshared:shared-experts": _GRANITE | {"shared_intermediate_size": 32},
    "hyperclovax:multipliers": {"residual_multiplier": 0.5, "embedding_multiplier": 10.0},
    "llama:mlp-bias": {"attention_bias": True, "mlp_bias": True},
    "llama4_text:dense-between": {"interleave_moe_layer_step": 2, "moe_layers": [1, 3], "use_qk_norm": False},
    "minimax:scaled-stream": {f"{branch}_alpha_factor": 3.56 for branch in ("full_attn", "linear_attn", "mlp")},
    "nemotron_h:latent-experts": {"moe_latent_size": 32},
    "olmo:clipped": {"clip_qkv": 1.0},
    "opt:post-norm": {"do_layer_norm_before": False, "word_embed_proj_dim": 32},
    "rwkv:8-blocks": {"num_hidden_layers": 8},  # it rescales the weights of the seventh on
    "stablelm:parallel": {"use_parallel_residual": True, "qk_layernorm": True},
}
# Wide enough for our own scans, which transformers' stand in for otherwise.
WIDE_STATES = {"mamba2": {"state_size": 32, "n_groups": 2}, "nemotron_h": {"ssm_state_size": 16}, "qwen3_5_text": {}}
# Their `hidden_states` are what leaves each block, which is not always what enters the next.
_REPORT_OUTPUTS = ("falcon_mamba", "hrm_text", "mamba", "rwkv")


def small_fields(config):
    """With every kind of layer that the default has."""
    fields = config.to_dict()
    depths = {name: value for name in _DEPTH_FIELDS if isinstance(value := fields.get(name), int)}
    small = dict.fromkeys(depths, _DEPTH)
    for name, value in fields.items():
        if name in config.sub_configs and hasattr(part := getattr(config, name), "sub_configs"):
            small[name] = {"model_type": value.get("model_type")} | small_fields(part)
        elif name in _SIZES and type(value) is int and value > 0:
            small[name] = _SIZES[name]
        elif name in _SPECIAL_IDS and value is not None:
            small[name] = _SPECIAL_IDS[name]
        elif (
            isinstance(value, list)
            and len(value) == next(iter(depths.values()), -1)
            and isinstance(value[0], str | int)
        ):
            small[name] = (_DEPTH * list(dict.fromkeys(value)))[:_DEPTH]
    if "kv_lora_rank" in small:  # latent attention has a KV head for each head
        small |= {"num_key_value_heads": 4, "head_dim": 8}
    if small.keys() >= {"state_size", "num_heads"}:
        small["num_heads"] = 8
    return small


@torch.no_grad()
def save_tiny_type(name, folder, **overrides):
    """For a type, or one of `VARIANTS`.

    Raises unless transformers itself runs the result, with its cache as without, at one row of states a position.
    """
    model_type, _, label = name.partition(":")
    kind = CONFIG_MAPPING[model_type]
    config = kind(**small_fields(kind()) | _MENDED.get(model_type, {}) | (VARIANTS[name] if label else {}) | overrides)
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 10**7, "it is still large"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for weight in model.parameters():  # at transformers' own scale attention is nearly uniform, which hides faults
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        elif weight.is_floating_point():
            weight.normal_(std=weight.shape[-1] ** -0.5)
    scale_query_norms(model)
    stored = model.state_dict()
    for path, buffer in model.named_buffers():  # training sets some too, such as Gemma 4's scale of a block's output
        if path in stored and buffer.ndim == 1 and buffer.is_floating_point():
            buffer += 0.2 * torch.rand_like(buffer)
    model.generation_config = GenerationConfig()
    weights = {path: each.clone() for path, each in stored.items()}
    prompt = torch.randint(3, 250, (1, 20))
    cached = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, do_sample=False)
    whole = model(cached[:, :-1], use_cache=False, output_hidden_states=True)
    assert whole.logits[0, 19:].argmax(dim=1).equal(cached[0, 20:]), "its own cache changes its tokens"
    assert all(each.shape[:-1] == (1, 23) and each.isfinite().all() for each in whole.hidden_states), (
        "its states are no rows"
    )
    model.load_state_dict(weights)  # RWKV's first run changes them
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


class Trial(NamedTuple):
    implementation: str
    preemptions: int
    cached_tokens: int
    site_kinds: set


CRAMPED = {"device": "cpu", "max_num_batched_tokens": 24, "kv_cache_tokens": 160, "max_num_seqs": 8}
# The weights of media encoders, which no update may change, and MiniMax's constants, which must agree with each other.
_UNTRAINED = re.compile("vision|visual|image|audio|whisper|vqmodel|multi_modal|adaptor|_decay$|slope_rate")


def try_in_server(folder, serve=serve_in_thread, **settings):
    """Six requests at once on a shared prefix, in chunks, in a small cache. Raises `AssertionError` if one is wrong."""
    rng = random.Random(0)
    shared = rng.choices(range(3, 250), k=35)
    prompts = [shared + rng.choices(range(3, 250), k=count) for count in (1, 4, 9, 12, 14, 27)]
    reference = load_reference(folder)
    with serve(model=str(folder), allow_load=True, **CRAMPED | settings) as client:
        info = client.info()
        results = map_until_preempted(client, prompts, capture=_every_layer(info), max_tokens=20, ignore_eos=True)
        stats = client.stats()
        for result in results:
            assert_like_transformers(result, reference)
        site_kinds = check_sites(client, reference, prompts[0])
        if info.reruns is not None:
            check_gradients(client, reference, prompts[:3])
            site_kinds.add("gradients")
        check_updates(client, folder, prompts[0])
    return Trial(info.implementation, stats.preemptions, stats.cached_tokens, site_kinds)


def _every_layer(info):
    """That `hidden_states` has, and the server offers."""
    offered = info.layers or range(info.num_layers + 2)
    return Capture(["final" if each > info.num_layers else each for each in offered if each != info.num_layers])


def check_sites(client, model, prompt):
    """Every site must be the tensor that transformers names so, from the cache too. Gives the kinds that it has."""
    info = client.info()
    capture = Capture(list(info.sites))
    cold, cached = (client.generate(prompt, max_tokens=2, ignore_eos=True, capture=capture) for _ in range(2))
    token_ids = prompt + cold.token_ids[:-1]
    expected, _ = run_hooked(model, token_ids, paths=info.sites.keys() & dict(model.named_modules()))
    expected |= run_transformer_lens(model, token_ids, info.aliases)
    found = [*cold.hidden.items(), *cached.hidden.items()]
    if "routed_experts" in info.sites:
        for result in cold, cached:
            assert np.array_equal(by_block(result, info.num_layers), routing_of(model, token_ids))
        found = [(site, rows) for site, rows in found if site != "routed_experts"]
    if info.aliases:
        found += client.generate(token_ids, max_tokens=0, capture=Capture(list(info.aliases))).hidden.items()
    if info.attention:
        weights = client.attention(token_ids, list(info.attention))
        found += [(f"attention.{block}", each) for block, each in weights.items()]
    wrong = dict.fromkeys(site for site, rows in found if site not in expected or not _is_close(rows, expected[site]))
    assert not wrong, f"these sites are not what transformers' modules of that name give: {' '.join(wrong)}"
    for site, rows in cold.hidden.items():
        if (added := cold.hidden.get(site.replace("_out.", "_out_post."))) is not None and split_site(site):
            assert (site in info.altered) != np.array_equal(rows, added), f"info().altered is wrong about {site}"
    for block in range(info.num_layers):
        kinds = "resid_pre", "attn_out_post", "mlp_out_post", "resid_post"
        terms = [cold.hidden.get(f"{kind}.{block}") for kind in kinds]
        if all(each is not None for each in terms):
            assert_rows_match(sum(terms[:-1]), terms[-1])
    kinds = {parts[0] for parts in map(split_site, info.sites) if parts} | info.sites.keys() & {"routed_experts"}
    return kinds | {hook.rpartition(".")[2] for hook in info.aliases} | ({"attention"} if info.attention else set())


def logit_difference(sites):
    sites["metric"] = sites["logits"][:, 7:8] - sites["logits"][:, 9:10]


def check_gradients(client, model, prompts):
    """Every site's must be autograd's, for requests that run together: cold, cached, and with a reply or none."""
    sites = [site for site in client.info().sites if site != "routed_experts"]
    asked = {"program": Program(logit_difference), "capture": Capture(sites, gradient_of="metric"), "ignore_eos": True}
    for max_tokens in 0, 3:
        for result in list(client.map(prompts, max_tokens=max_tokens, cache_salt="gradients", **asked)):
            expected = autograd_gradients(
                model,
                result.prompt_token_ids + result.token_ids[:-1],
                lambda seen: (seen["logits"][:, 7] - seen["logits"][:, 9]).sum(),
                paths=set(sites) & dict(model.named_modules()).keys(),
            )
            wrong = [site for site in sites if not is_like_autograd(result.gradients[site], expected[site])]
            assert not wrong, f"these sites' gradients are not autograd's: {' '.join(wrong)}"


def _is_close(actual, expected):
    """Each row, by its own norm. Rounding decides all of a row that is far smaller than the others."""
    norms = np.linalg.norm(expected, axis=-1)
    allowed = 1e-3 * np.maximum(norms, 1e-2 * np.median(norms))
    return actual.shape == expected.shape and (np.linalg.norm(actual - expected, axis=-1) <= allowed).all()


def check_updates(client, folder, prompt):
    """An update with the served folder changes nothing, and one with another folder equals loading that folder."""
    asked = {"max_tokens": 3, "ignore_eos": True, "capture": _every_layer(client.info())}
    before = client.generate(prompt, cache_salt="before", **asked)
    client.update_weights(folder)
    after = client.generate(prompt, cache_salt="after", **asked)
    for layer, rows in before.hidden.items():
        np.testing.assert_array_equal(after.hidden[layer], rows, f"an update with its own folder changed layer {layer}")
    with tempfile.TemporaryDirectory() as scratch:
        other = shutil.copytree(folder, Path(scratch) / "other")
        tensors, generator = load_file(Path(folder) / "model.safetensors"), torch.Generator().manual_seed(0)
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not _UNTRAINED.search(name):
                tensors[name] = tensor * (1 + 0.2 * torch.randn(tensor.shape, generator=generator))
        save_file(tensors, other / "model.safetensors", {"format": "pt"})
        client.update_weights(other)
        assert_like_transformers(client.generate(prompt, **asked), load_reference(other))


def scale_query_norms(model):
    """Gemma 4 leaves the scale to this norm. Saturated, transformers' own gradients differ by 1e-3 from float64's."""
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(getattr(module, "q_norm", None), "weight"):
            module.q_norm.weight *= module.head_dim**-0.5


def load_reference(folder):
    kind = getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def assert_like_transformers(result, model):
    """`result` is greedy, and has layers of `hidden_states` at every position."""
    token_ids, entering = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]]), []
    with contextlib.ExitStack() as hooks:
        for block in (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)):
            if model.config.model_type in _REPORT_OUTPUTS:
                hooks.enter_context(block.register_forward_pre_hook(lambda _, args: entering.append(args[0].clone())))
        output = model(token_ids, use_cache=False, output_hidden_states=True)
    expected = dict(enumerate(entering or output.hidden_states[:-1])) | {"final": output.hidden_states[-1]}
    for layer, rows in result.hidden.items():
        assert_rows_match(rows, expected[layer][0])
    assert result.token_ids == output.logits[0, len(result.prompt_token_ids) - 1 :].argmax(dim=1).tolist()
