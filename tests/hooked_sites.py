"""Sites as a researcher would read and edit them: by hooks on the modules that transformers itself names so.

The server finds a block's parts by what they do. This goes only by their names, so each is a check on the other.
"""

import contextlib
import re
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import nn

# Where a block has several of a kind, the first one listed is meant.
_BLOCK_LISTS = "layers layer h blocks"
_ATTENTION = "self_attn self_attention attn attention multi_head_attention linear_attn mamba conv temporal_block mixer"
_ATTENTION_OUT = "o_proj out_proj c_proj dense Wo attention.out_proj"
_AFTER_ATTENTION = "post_self_attn_layernorm post_operator_norm post_norm1"
_BEFORE_MLP = """pre_feedforward_layernorm pre_mlp_layernorm pre_ff_layernorm feedforward_layernorm ffn_norm mlp_norm
    ln_2 norm_2 layernorm2 channel_pre_norm final_layer_norm"""
_MLP = "mlp feed_forward ffn mlp_block block_sparse_moe shared_mlp"
_MLP_FIRST = "gate_proj w1 up_proj c_fc fc1 fc_in dense_h_to_4h 0"
_MLP_DOWN = "down_proj w2 c_proj fc2 fc_out dense_4h_to_h output_linear Wo 2"
_AFTER_MLP = "post_feedforward_layernorm post_mlp_layernorm post_ffn_norm post_norm2"


def _part(holder, names):
    parts = dict(holder.named_modules()) if holder is not None else {}
    return next((parts[name] for name in names.split() if name in parts), None)


def _branches(block):
    attention, mlp = _part(block, _ATTENTION), _part(block, _MLP)
    if re.search("MLP|MoE$", type(attention).__name__):  # Nemotron-H calls either kind its mixer
        return None, attention
    return attention, mlp


def _places(block):
    """Each kind of site, as a module and its side, in the order in which the block reaches them."""
    attention, mlp = _branches(block)
    first, last = (block.fc1, block.fc2) if hasattr(block, "fc1") else (mlp, mlp)
    after_attention, before_mlp = _part(block, _AFTER_ATTENTION), _part(block, _BEFORE_MLP)
    # Llama's norm of this name comes before the MLP. Gemma's and OLMo 2's come before attention is added.
    if after_attention is None and (before_mlp is not None or not hasattr(block, "input_layernorm")):
        after_attention = _part(block, "post_attention_layernorm")
    elif before_mlp is None:
        before_mlp = _part(block, "post_attention_layernorm")
    is_parallel = getattr(block, "use_parallel_residual", False)
    places = {
        "attn_in": (attention, "input"),
        "z": (_part(attention, _ATTENTION_OUT) if "Attention" in type(attention).__name__ else None, "input"),
        "attn_out": (attention, "output"),
        "attn_out_post": (after_attention or attention, "output"),
        "resid_mid": (None if is_parallel else before_mlp or first, "input"),
        "mlp_in": (first, "input"),
        "mlp_act": (_part(mlp or block, _MLP_DOWN), "input"),
        "mlp_out": (last, "output"),
        "mlp_out_post": (_part(block, _AFTER_MLP) or last, "output"),
    }
    return {kind: place for kind, place in places.items() if place[0] is not None}


def _router(block):
    """The module with the weights that score the MLP's experts."""
    router = _part(_branches(block)[1], "router gate") or _part(block, "router")
    return next((each for each in router.modules() if _is_matrix(each)), None) if router else None


def _is_matrix(module):
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _same(tensor):
    return tensor


def _blocks_of(model):
    lists = [each for path, each in model.named_modules() if path.rpartition(".")[2] in _BLOCK_LISTS.split()]
    return [block for each in lists if isinstance(each, nn.ModuleList) for block in each]


@torch.no_grad()
def run_hooked(model, token_ids, edits=None, paths=()):
    """Every site's rows, the modules at `paths`, and the logits. `edits` has functions that change a site's rows.

    A block's attention weights are under "attention.K". It patches the family's attention, so a server in this process
    must be idle meanwhile.
    """
    seen, logits = _run_hooked(model, token_ids, edits or {}, paths, {})
    return {site: rows.numpy() for site, rows in seen.items()}, logits


def autograd_gradients(model, token_ids, metric, edits=None, paths=()):
    """Every site's gradient of `metric`, which gets the sites' rows and "logits", and gives a number."""
    gradients = {}
    seen, logits = _run_hooked(model.requires_grad_(False), token_ids, edits or {}, paths, gradients)
    logits.register_hook(lambda gradient: gradients.update(logits=gradient.numpy()))
    metric(seen | {"logits": logits}).backward()
    return {site: gradients.get(site, np.zeros(rows.shape)) for site, rows in (seen | {"logits": logits}).items()}


def is_like_autograd(actual, expected, positions=slice(None)):
    """Each row within 1e-3 of its own norm, or of a tenth of the root mean square of them all, if that is more.

    Some rows are what rounding leaves of terms that cancel, as for a query that sees only one key.
    """
    norms = np.linalg.norm(expected, axis=-1)
    allowed, expected = 1e-3 * np.maximum(norms, np.sqrt(np.mean(norms**2)) / 10)[positions], expected[positions]
    return actual.shape == expected.shape and bool((np.linalg.norm(actual - expected, axis=-1) <= allowed).all())


def _run_hooked(model, token_ids, edits, paths, gradients):
    seen, count = {}, len(token_ids)
    entered = []  # a model may run a block twice, so blocks are numbered as they run

    def visit(name, tensor, scale=1):
        if count not in tensor.shape:  # such as the rows that experts get
            return tensor
        site = name if name in paths else f"{name}.{len(entered) - 1}"
        moved = tensor.movedim(axis := tensor.shape.index(count), 0)
        rows = moved.reshape(count, -1) * scale
        # The block goes on with these very tensors, whatever a hook returns.
        is_shared, is_probed = name in ("resid_mid", "k", "value"), torch.is_grad_enabled()
        if site in edits or (is_probed and not is_shared):
            rows = edits.get(site, _same)(rows) + torch.zeros((), requires_grad=is_probed)
            edited = (rows / scale).reshape(moved.shape).movedim(0, axis)
            tensor = tensor.copy_(edited) if is_shared else edited
        if is_probed and is_shared:
            rows = tensor.movedim(axis, 0).reshape(count, -1)
            tensor.register_hook(lambda own: gradients.update({site: own.movedim(axis, 0).reshape(count, -1).numpy()}))
        elif is_probed:
            rows.register_hook(lambda own: gradients.update({site: own.numpy().copy()}))
            tensor = tensor.clone()
        seen[site] = rows.clone()
        return tensor

    def on_input(name, _, args, kwargs):
        if args:
            return (visit(name, args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": visit(name, kwargs["hidden_states"])}

    def on_output(name, scale, _, __, output):
        if isinstance(output, torch.Tensor):
            return visit(name, output, scale)
        first = visit(name, output[0], scale)
        return [first, *output[1:]] if isinstance(output, list) else (first, *output[1:])

    def route(forward, *args, **kwargs):
        """Most routers go on to choose the experts, so the logits are the result of their first product."""
        linear, visits = nn.functional.linear, [partial(visit, "router_logits")]
        with mock.patch.object(
            nn.functional, "linear", lambda *own, **more: (visits.pop() if visits else _same)(linear(*own, **more))
        ):
            return forward(*args, **kwargs)

    def attend(eager, module, queries, keys, values, *args, **kwargs):
        heads = visit("q", queries), visit("k", keys), visit("value", values)
        output, weights = eager(module, *heads, *args, **kwargs)
        seen[f"attention.{len(entered) - 1}"] = weights[0]
        return output, weights

    with contextlib.ExitStack() as hooks:

        def hook(name, module, side, scale=1):
            if side == "input":
                hooks.enter_context(module.register_forward_pre_hook(partial(on_input, name), with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_hook(partial(on_output, name, scale)))

        blocks = _blocks_of(model)
        for family in {sys.modules[type(block).__module__] for block in blocks}:
            if eager := getattr(family, "eager_attention_forward", None):
                hooks.enter_context(mock.patch.object(family, "eager_attention_forward", partial(attend, eager)))
        for path in paths:
            hook(path, model.get_submodule(path), "output")
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda own, _: entered.append(own)))
            hook("resid_pre", block, "input")
            if own := getattr(
                attention := _branches(block)[0], "_upcast_and_reordered_attn", None
            ):  # GPT-2's other way
                diverted = partial(attend, own.__func__, attention)
                hooks.enter_context(mock.patch.object(attention, own.__name__, diverted))
            scale = getattr(block, "residual_multiplier", getattr(block, "residual_scale", 1))
            for kind, place in _places(block).items():
                hook(kind, *place, scale if kind.endswith("_post") else 1)
            if router := _router(block):
                hooks.enter_context(mock.patch.object(router, "forward", partial(route, router.forward)))
            hook("resid_post", block, "output")
        logits = model(torch.tensor([token_ids]), use_cache=False).logits[0]
    return seen, logits


@torch.no_grad()
def routing_of(model, token_ids):
    """`[tokens, blocks, top_k]`, ascending: the ids that each block's router returns, or that its experts are given."""
    blocks, found = _blocks_as_run(model), {}

    def note(block, _module, args, output):
        values = (*(output if isinstance(output, tuple) else ()), *args)
        if ids := [each for each in values if isinstance(each, torch.Tensor) and each.dtype == torch.int64]:
            found.setdefault(block, np.sort(ids[0].reshape(len(token_ids), -1).numpy()))

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            for holder in filter(lambda each: hasattr(each, "experts"), block.modules()):
                for module in filter(None, (_part(holder, "router gate"), holder.experts)):
                    hooks.enter_context(module.register_forward_hook(partial(note, block)))
        model(torch.tensor([token_ids]), use_cache=False)
    dense = np.full_like(next(iter(found.values())), -1)
    return np.stack([found.get(block, dense) for block in blocks], axis=1)


def by_block(result, num_blocks):
    """A result's "routed_experts", as `routing_of` gives them."""
    return np.sort(result.hidden["routed_experts"].reshape(len(result.positions), num_blocks, -1))


def run_transformer_lens(model, token_ids, names):
    """The rows of TransformerLens's hooks that are the outputs of modules: of the embeddings, and of projections."""
    paths, places = {module: path for path, module in model.named_modules()}, {}
    blocks = _blocks_as_run(model)
    for name in names:
        if name == "hook_embed":
            places[name] = model.get_input_embeddings()
            continue
        _, index, _, hook = name.split(".")
        attention, mlp = _branches(block := blocks[int(index)])
        if hook == "hook_pre":
            places[name] = _part(mlp or block, _MLP_FIRST)
        else:
            places[name] = _part(attention, f"{hook[-1]}_proj W{hook[-1]} c_attn query_key_value")
    seen, _ = run_hooked(model, token_ids, paths={paths[module] for module in places.values()})
    rows = {name: seen[paths[module]] for name, module in places.items()}
    for name, module in places.items():
        if paths[module].endswith("c_attn"):  # queries, keys and values, side by side
            width, key_width = (seen[f"{kind}.{name.split('.')[1]}"].shape[1] for kind in "qk")
            rows[name] = rows[name][:, :width] if name.endswith("q") else rows[name][:, width : width + key_width]
        elif paths[module].endswith("query_key_value"):  # the three, head by head
            heads = rows[name].reshape(len(token_ids), model.config.num_attention_heads, 3, -1)
            rows[name] = heads[:, :, "qk".index(name[-1])].reshape(len(token_ids), -1)
    return rows


@torch.no_grad()
def _blocks_as_run(model):
    ran = []
    with contextlib.ExitStack() as hooks:
        for block in _blocks_of(model):
            hooks.enter_context(block.register_forward_pre_hook(lambda own, _: ran.append(own)))
        model(torch.ones(1, 2, dtype=torch.long), use_cache=False)
    return ran
