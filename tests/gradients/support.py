"""One metric, as a program and as autograd on transformers has it."""

from omni import Capture, Program
from tests.hooked_sites import autograd_gradients, is_like_autograd
from tests.model_types import logit_difference
from tests.together.reference import positions_of

PROMPT = list(range(40, 77))


def asking(layers, summed="all", function=logit_difference, **capture):
    """The options of a request for these sites' gradients."""
    return {"program": Program(function, summed), "capture": Capture(layers, gradient_of="metric", **capture)}


def tokens_of(result):
    return result.prompt_token_ids + result.token_ids[:-1]


def expected_for(model, result, summed="all", edits=None, paths=()):
    """Autograd's gradients of `logit_difference`, by the names of layers too."""
    token_ids, count = tokens_of(result), model.config.num_hidden_layers
    rows = positions_of(summed, len(result.prompt_token_ids), len(token_ids))
    norm = next(path for path, _ in model.named_modules() if path in ("model.norm", "transformer.ln_f"))
    expected = autograd_gradients(
        model, token_ids, lambda seen: (seen["logits"][rows, 7] - seen["logits"][rows, 9]).sum(), edits, [norm, *paths]
    )
    layers = {layer: expected[f"resid_pre.{layer}"] for layer in range(count)}
    return expected | layers | {count: expected[f"resid_post.{count - 1}"], "final": expected[norm]}


def assert_like_autograd(result, expected):
    assert result.gradients.keys() == result.hidden.keys() and result.gradients
    wrong = [
        site for site, rows in result.gradients.items() if not is_like_autograd(rows, expected[site], result.positions)
    ]
    assert not wrong, f"these are not autograd's: {wrong}"
