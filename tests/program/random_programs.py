"""Random functions over sites, and what they give when numpy itself runs them in hooks on transformers."""

from typing import NamedTuple

import numpy as np
import torch

from omni import programs
from tests.hooked_sites import run_hooked
from tests.together.reference import positions_of

WIDTH = 12


def _assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def _through_a_view(x, draw):
    x = x + 0
    heads = x.reshape(-1, 3, 4)
    heads[:, 1] *= draw(4)
    x[:, :2] += 1
    return x + heads.reshape(x.shape)


def _largest(x, draw):
    values, places = programs.top_k(x + draw(WIDTH), 6)
    return np.hstack([values, places / WIDTH])


# Each takes `[rows, WIDTH]` to the same, with values near 1. `draw` gives a random array of a shape.
STEPS = [
    lambda x, draw: np.tanh(x @ draw(WIDTH, WIDTH) + draw(WIDTH)),
    lambda x, draw: np.maximum(x @ draw(WIDTH, 1500), 0) @ draw(1500, WIDTH) / 100,
    lambda x, draw: np.where(x > draw(WIDTH), x, -x / 2),
    lambda x, draw: np.clip(x, -0.5, 0.7) * draw(1, WIDTH) - np.minimum(x, 0),
    lambda x, draw: np.log(1 + np.exp(-abs(x))) + np.sqrt(x**2 + 1),
    lambda x, draw: (x - x.mean(-1, keepdims=True)) / (x.std(axis=1, ddof=1)[:, None] + 0.1),
    lambda x, draw: x / (np.linalg.norm(x, axis=-1, keepdims=True) + 0.1) + x.max(1, keepdims=True) / 3,
    lambda x, draw: np.concatenate([x[:, 7:], x[:, [3, 0, -1]], x[:, 10:2:-2]], axis=1),
    lambda x, draw: np.stack([x.reshape(-1, 3, 4).sum(1), x.reshape(x.shape[0], -1, 3).min(-1), x[..., :4]], 1).reshape(
        -1, WIDTH
    ),
    lambda x, draw: (x.reshape(-1, 3, 4).swapaxes(1, 2) @ draw(3, 3)).transpose(0, 2, 1).reshape(-1, WIDTH),
    lambda x, draw: (x.reshape(-1, 3, 4) @ np.tanh(x[:, :12]).reshape(-1, 4, 3)[:, :, [0, 1, 2, 0]]).reshape(x.shape),
    lambda x, draw: x * ((x @ draw(WIDTH) > 0) & ~(x[:, 0] < -1))[:, None],
    lambda x, draw: _assigned(x, np.s_[:, [1, 5]], x[:, 2:4] * 2),
    lambda x, draw: _assigned(x, x < -0.2, 0.25),
    lambda x, draw: np.sort(x) + abs(x) ** 1.5 / 4,
    lambda x, draw: programs.softmax(x) * 3 + programs.sigmoid(x),
    _through_a_view,
    _largest,
]
SCANS = [
    lambda x: np.cumsum(x, axis=0) / 10,
    np.maximum.accumulate,
    lambda x: programs.moving_average(x, 5),
    lambda x: programs.exponential_average(x, 0.8),
]


class RandomFunction(NamedTuple):
    """`form` seeds its operations, and `arrays` their numbers. `widths` has the sites, in the model's order."""

    form: int
    arrays: int
    widths: dict

    def __call__(self, sites):
        choices, numbers = np.random.default_rng(self.form), np.random.default_rng(self.arrays)
        names = list(self.widths)

        def draw(*shape):
            return numbers.normal(size=shape).astype(np.float32)

        def pick(options):
            return options[choices.integers(len(options))]

        def value(among):
            sources = [pick(among) for _ in range(choices.integers(1, 3))]
            x = sum(
                np.tanh(sites[each] @ draw(self.widths[each], WIDTH) / self.widths[each] ** 0.5) for each in sources
            )
            for _ in range(choices.integers(1, 4)):
                x = pick(STEPS)(x, draw)
            return x

        sites["before"] = value(names)
        for place in sorted(choices.choice(len(names), choices.integers(0, 4), replace=False)):
            name, width = names[place], self.widths[names[place]]
            change = value(names[: place + 1]) @ draw(WIDTH, width) / 20
            match choices.integers(3):
                case 0:
                    sites[name] = sites[name] * 0.9 + change
                case 1:
                    sites[name] += change
                case 2:
                    sites[name][:, : width // 2] = change[:, 1::2]
        # The logits that an edit gave are kept nowhere, so only a capture of the same positions could read them.
        after = value([name for name in names if name != "logits"])
        sites["after"] = after[:, 0] if choices.integers(2) else after
        sites["scanned"] = pick(STEPS)(pick(SCANS)(after), draw)


class _Sites(dict):
    """Arrays, of which only the rows at a program's positions keep what is assigned to them."""

    def __init__(self, own, positions):
        super().__init__({name: rows.copy() for name, rows in own.items()})
        self._own, self._others = own, np.setdiff1d(np.arange(len(own["logits"])), positions)

    def __getitem__(self, name):
        rows = super().__getitem__(name)
        if name in self._own:
            rows[self._others] = self._own[name][self._others]
        return rows

    def __setitem__(self, name, value):
        super().__setitem__(name, np.array(value, np.float32))


def in_hooks(model, function, token_ids, prompt_length, edited=(), positions="all", steers=None):
    """Every site after the function has run. Each pass finds one more edit, from rows that the earlier ones shaped."""
    num_layers = model.config.num_hidden_layers
    norm = next(path for path, _ in model.named_modules() if path in ("model.norm", "transformer.ln_f"))
    places = {layer: f"resid_pre.{layer}" for layer in range(num_layers)}
    places |= {num_layers: f"resid_post.{num_layers - 1}", "final": norm}
    found, steers, sites = {}, steers or {}, None
    for _ in range(len(edited) + 1):
        own = {}

        def edit(name, rows, own=own, found=found):
            own[name] = (rows + torch.as_tensor(steers.get(name, 0))).numpy().copy()
            return torch.from_numpy(found.get(name, own[name]))

        hooks = {places.get(name, name): lambda rows, name=name: edit(name, rows) for name in (*edited, *steers)}
        seen, logits = run_hooked(model, token_ids, hooks, [norm])
        own = seen | {name: seen[place] for name, place in places.items()} | {"logits": logits.numpy()} | own
        function(sites := _Sites(own, positions_of(positions, prompt_length, len(token_ids))))
        found = {name: sites[name] for name in edited[: len(found) + 1]}
    return {name: sites[name].reshape(len(token_ids), -1) for name in sites if not str(name).startswith("attention")}
