"""A tiny classifier for any type of encoder, and a trial of it in a server."""

import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForSequenceClassification
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from omni import Capture, Program, Steer
from omni.program.sites import split_site
from tests.model_types import Trial, small_fields
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match, byte_tokenizer

ENCODER_TYPES = sorted(
    name
    for name in MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys() & MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    if not getattr(CONFIG_MAPPING[name], "is_encoder_decoder", False)
)
_SIZES = {
    **dict.fromkeys(("dim", "emb_dim", "pooler_hidden_size", "embedding_size", "true_hidden_size"), 64),
    **{"hidden_dim": 128, "local_attention": 12, "cls_token_id": 257, "sep_token_id": 258, "pad_token_id": 1},
}


@torch.no_grad()
def save_tiny_classifier(model_type, folder, **overrides):
    kind = CONFIG_MAPPING[model_type]
    fields = small_fields(kind()) | {name: size for name, size in _SIZES.items() if name in kind().to_dict()}
    config = kind(**fields | {"num_labels": 3} | overrides)
    with torch.device("meta"):
        assert AutoModelForSequenceClassification.from_config(config).num_parameters() < 10**7, "it is still large"
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        weight.add_(0.2 * torch.randn_like(weight)) if weight.ndim == 1 else weight.normal_(
            std=weight.shape[-1] ** -0.5
        )
    assert model(torch.randint(3, 250, (1, 20))).logits.isfinite().all()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load_classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()


def run(model, token_ids, **options):
    ids = torch.tensor([token_ids])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), output_hidden_states=True, **options)


@torch.no_grad()
def logits_of(model, prompts):
    return np.concatenate([run(model, prompt).logits.numpy() for prompt in prompts])


@torch.no_grad()
def _outputs_by_path(model, token_ids, paths):
    seen, modules = {}, dict(model.named_modules())

    def note(path, output):
        seen[path] = (output if isinstance(output, torch.Tensor) else output[0]).clone()

    hooks = [modules[path].register_forward_hook(lambda _, __, out, path=path: note(path, out)) for path in paths]
    run(model, token_ids)
    for hook in hooks:
        hook.remove()
    return seen


def _second_logit(sites):
    sites["metric"] = sites["logits"][:, 1]


def _check_gradient(client, model, prompt):
    """Of the first position's logit, which is the text's own if the model reads that row."""
    capture = Capture([1], gradient_of="metric")
    result = client.generate(prompt, max_tokens=0, program=Program(_second_logit, positions=[0]), capture=capture)
    output = run(model, prompt)
    (expected,) = torch.autograd.grad(output.logits[0, 1], output.hidden_states[1])
    np.testing.assert_allclose(result.gradients[1], expected[0], atol=1e-3 * float(expected.abs().max()))


def _check_update(client, folder, prompts):
    """An update with another folder equals loading that folder."""
    with tempfile.TemporaryDirectory() as scratch:
        other = shutil.copytree(folder, Path(scratch) / "other")
        tensors, generator = load_file(other / "model.safetensors"), torch.Generator().manual_seed(0)
        noise = {name: 0.2 * torch.randn(each.shape, generator=generator) for name, each in tensors.items()}
        changed = {
            name: each * (1 + noise[name]) if each.is_floating_point() else each for name, each in tensors.items()
        }
        save_file(changed, other / "model.safetensors", {"format": "pt"})
        client.update_weights(other)
        assert_rows_match(client.classify(prompts, activation=False), logits_of(load_classifier(other), prompts))


def try_encoder_in_server(folder, **settings):
    """Prompts of many lengths at once, one of them steered. Raises `AssertionError` if one is wrong."""
    rng, model = random.Random(0), load_classifier(folder)
    with serve_in_thread(model=str(folder), device="cpu", allow_load=True, **settings) as client:
        info = client.info()
        lengths = 33, 2, 17, 200, 90, 5, info.max_model_len, 40
        prompts = [rng.choices(range(3, 250), k=length) for length in lengths]
        prompts[2][4:6] = [model.config.pad_token_id] * 2  # which some models leave out of their positions
        steered = {"prompt": prompts[0], "steer": Steer(1, np.arange(info.hidden_size) / 9)}
        client.pause("keep")  # so that they share steps
        capture = Capture([*range(info.num_layers), "final"])
        streams = [
            client.stream(**each, max_tokens=0, capture=capture)
            for each in (steered, *({"prompt": p} for p in prompts))
        ]
        client.stats()
        client.resume()
        (changed,), *results = map(list, streams)
        for prompt, (result,) in zip(prompts, results, strict=True):
            with torch.no_grad():
                expected = run(model, prompt).hidden_states
                final = model.base_model(torch.tensor([prompt]))[0]
            for layer, rows in result.hidden.items():
                assert_rows_match(rows, (final if layer == "final" else expected[layer])[0])
        assert_rows_match(changed.hidden[1], results[0][0].hidden[1] + steered["steer"].vector)
        assert not np.allclose(changed.hidden["final"], results[0][0].hidden["final"], atol=1e-3)
        assert_rows_match(client.classify(prompts, activation=False), logits_of(model, prompts))
        if paths := [site for site in info.sites if not split_site(site)]:
            result, _ = client.map(prompts[:2], max_tokens=0, capture=Capture(paths))
            for path, output in _outputs_by_path(model, prompts[0], paths).items():
                rows = output.movedim(output.shape.index(lengths[0]), 0).reshape(lengths[0], -1)
                np.testing.assert_allclose(result.hidden[path], rows, atol=1e-3 * float(rows.abs().max()), err_msg=path)
        kinds = {parts[0] for site in info.sites if (parts := split_site(site))}
        if info.reruns and info.pooling == "first":
            _check_gradient(client, model, prompts[0])
            kinds.add("gradients")
        _check_update(client, folder, prompts[:3])
    return Trial(info.implementation, 0, 0, kinds)
