"""One seeded session of random features together, through the public client. Hooks and PEFT then check each request.

A seed fixes the model, the settings and all that the client does. How requests share steps also depends on timing.
"""

import json
import random
from collections import Counter

import numpy as np
from msgspec.structs import replace
from safetensors.numpy import save_file

from omni import Capture, Clamp, Lora, Steer
from tests.servers import serve_in_thread, wait_until_idle
from tests.together.checks import Checker, Monitor, Request
from tests.together.reference import Reference

# Seeds take these in turn.
MODELS = [
    ("llama", "tuned"),
    ("gemma4_text:shared-kv", "batched"),
    ("gpt2", "plain"),
    ("qwen3", "tuned"),
    ("lfm2", "batched"),
    ("qwen3_moe", "batched"),
    ("qwen2", "tuned"),
    ("gemma2", "batched"),
    ("qwen3_5_text", "batched"),
    ("mistral", "tuned"),
    ("gpt2", "batched"),
    ("llama", "plain"),
    ("llama", "batched"),
]
SGLANG_MODELS = [(name, None) for name in ("llama", "qwen3", "gemma3_text")]
_RECURRENT = ("lfm2", "qwen3_5_text")
_TOKENS = range(3, 250)
_MOST_BEHIND = 3  # versions, for a running request. With one more, the server refuses an update


def run_session(seed, folder, num_rounds=1, tolerance=1e-3, serve=serve_in_thread, **settings):
    """Raises if any request is wrong, and gives counts of what took place. `settings` are the server's."""
    rng = random.Random(seed)
    is_native = settings.get("backend", "native") == "native"
    models = MODELS if is_native else SGLANG_MODELS
    name, implementation = models[seed % len(models)]
    settings = _random_settings(rng, name, implementation) | settings
    reference = Reference(name, folder, {"int8": 8, "int4": 4}.get(settings.get("quantize")), seed, is_native)
    monitor, adapter = _random_monitor(rng, reference), reference.new_adapter(rng)
    audit_log = folder / "audit.jsonl"
    audit_log.touch()
    fixed = {"model": str(reference.folder), "lora": {"first": str(adapter)}, "allow_load": True}
    if monitor is not None:
        save_file({"weight": monitor.weight, "bias": np.array(monitor.bias, np.float32)}, folder / "probe")
        own = {"layer": monitor.site, "action": monitor.action, "positions": monitor.positions}
        fixed |= {"monitors": [{"name": "random", "probe": str(folder / "probe"), **own}], "audit_log": str(audit_log)}
    with serve(deny="none", **fixed | settings) as client:
        session = _Session(client, reference, adapter, rng)
        session.run(num_rounds)
        wait_until_idle(client)
        info, stats = client.info(), client.stats()

    flags = {flag["request_id"]: flag for flag in map(json.loads, audit_log.read_text().splitlines())}
    checker = Checker(reference, info.heads, monitor, tolerance)
    for request in session.requests:
        try:
            checker.check(request, flags.get(request.options["request_id"]))
        except AssertionError as error:
            error.add_note(f"seed {seed}, {name}, {settings}, {monitor and monitor[::3]}: {_described(request)}")
            raise
    counts = {"preemptions": stats.preemptions, "cached tokens": stats.cached_tokens, "flags": len(flags)}
    counts |= {
        "accepted guesses": stats.accepted_tokens,
        info.implementation or info.backend: 1,
        info.quantization or "floats": 1,
    }
    return session.tally + Counter(counts) + Counter(f"ended by {each.finish_reason}" for each in session.requests)


def _random_settings(rng, name, implementation):
    """The caches and steps are small, so that requests crowd each other. So is the window, so that unread ones wait."""
    if implementation is None:  # on SGLang
        sizes = {"max_num_seqs": (3, 8), "max_num_batched_tokens": (24, 64, 200), "state_cache_mb": (0, 0.1, 16)}
        return {"kv_cache_tokens": 256, "overlap": rng.random() < 0.7} | {key: rng.choice(sizes[key]) for key in sizes}
    has_draft = implementation != "plain" and name not in _RECURRENT and rng.random() < 0.5
    return {
        "device": "cpu",
        "dtype": "float32",
        "implementation": implementation,
        "quantize": rng.choice([None, None, "int8", "int4"]),
        "draft": "ngram" if has_draft else None,
        "overlap": not has_draft and rng.random() < 0.5,
        "static_decode": rng.choice([None, None, False]),
        "max_num_seqs": rng.choice([3, 8]),
        "max_num_batched_tokens": rng.choice([24, 64, 200]),
        "kv_cache_tokens": rng.choice([160, 256]),
        "state_cache_mb": rng.choice([0, 0.1, 16]),
        "stream_window_mb": 0.01,
    }


def _random_monitor(rng, reference):
    """Flags about one request in five."""
    if (action := rng.choice([None, "log", "stop", "stop"])) is None:
        return None
    site, positions = rng.choice([1, "final", "mlp_out.1", "resid_mid.2"]), rng.choice(["all", "generated"])
    rows = np.concatenate([reference.run(rng.choices(_TOKENS, k=100), 100)[0][site] for _ in range(4)])
    weight = np.float32([rng.gauss(0, 1) for _ in range(rows.shape[1])])
    weight /= (rows @ weight).std()
    return Monitor(site, weight, -np.quantile(rows @ weight, 0.998 if positions == "all" else 0.98), action, positions)


def _weakened(steer):
    if isinstance(steer, Clamp):
        return replace(steer, values={feature: value / 2 for feature, value in steer.values.items()})
    return replace(steer, scale=steer.scale / 2)


def _described(request):
    with np.printoptions(threshold=0, edgeitems=1, precision=2):
        return f"{len(request.prompt)} tokens, version {request.version}, {request.options}"


class _Session:
    def __init__(self, client, reference, adapter, rng):
        self.requests, self.tally = [], Counter()
        self._client, self._info, self._reference, self._rng = client, client.info(), reference, rng
        self._arrays = np.random.default_rng(rng.getrandbits(32))
        self._open = []  # of requests and their streams
        self._version, self._adapters = 0, {"first": adapter}
        self._prefixes = [rng.choices(_TOKENS, k=count) for count in (17, 35, 50)]
        # A layer stands for the two sites that are the same tensor.
        sites = [site for site in self._info.sites if site.count(".") == 1 and site[-1].isdecimal()]
        self._sites = [site for site in sites if not site.startswith(("resid_pre", "resid_post"))]
        self._sites += 3 * [*range(self._info.num_layers + 1), "final"]
        self._reload_features()

    def run(self, num_rounds):
        turns = 6 * [self._start] + 4 * [self._read] + [self._abort, self._reload_features]
        turns += 2 * [self._start_twins, self._update, self._reload_adapter]
        for _ in range(num_rounds):
            self._start()
            for turn in self._rng.sample(turns, len(turns)):
                turn()
        self._finish(self._version)

    def _finish(self, last_version):
        """Reads to its end each request that began on this version of the weights, or on an earlier one."""
        for request, stream in self._open:
            request.chunks += stream if request.version <= last_version else []

    def _start(self):
        for _ in range(self._rng.randint(1, 5)):
            self._submit(*self._random_request())

    def _start_twins(self):
        """The second differs in one thing, and comes while the first's prompt is still cached."""
        prompt, name = self._rng.choices(_TOKENS, k=40), self._rng.choice(["first", "second"])
        steer = self._steer(["all"])
        options = {"max_tokens": 2, "ignore_eos": True, "capture": Capture(["final"], "last_prompt"), "steer": [steer]}
        if name not in self._adapters:
            self._load_adapter(name)
        request, stream = self._submit(prompt, options | {"lora": name})
        request.chunks += stream
        change = self._rng.choice(["steer", "steer", "adapter", "adapter", "weights"])
        if change == "adapter":
            self._load_adapter(name)
        elif change == "weights":
            self._update()
        elif isinstance(steer, Clamp) and self._rng.random() < 0.5:
            self._reload_features()
        else:
            options["steer"] = [_weakened(steer)]
        self._submit(prompt, options | {"lora": name})

    def _submit(self, prompt, options):
        options["request_id"], adapter = str(len(self.requests)), self._adapters.get(options.get("lora"))
        self.requests.append(Request(prompt, options, self._version, adapter, self._features))
        self._open.append((self.requests[-1], self._client.stream(prompt, **options)))
        self.tally.update(type(steer).__name__.lower() + "s" for steer in options["steer"])
        self.tally["adapted requests"] += adapter is not None
        return self._open[-1]

    def _read(self):
        """Some of the latest streams, each for a few chunks."""
        for request, stream in self._open[-self._rng.randint(1, 8) :]:
            request.chunks += [chunk for _, chunk in zip(range(self._rng.randint(1, 8)), stream, strict=False)]

    def _abort(self):
        if self._open:
            request, stream = self._rng.choice(self._open[-4:])
            self._begin(request, stream)
            request.was_aborted = True
            stream.abort()

    def _update(self):
        self._finish(self._version - _MOST_BEHIND)
        names, way = self._reference.names, self._rng.choice(["some", "all", "folder"])
        weights = self._reference.train(self._rng.sample(names, 6) if way == "some" else names)
        weights = self._reference.save(weights) if way == "folder" else weights
        self._version += 1
        assert self._change("updates", self._client.update_weights, weights) == self._version

    def _reload_adapter(self):
        name = self._rng.choice(["first", "second"])
        if name in self._adapters and self._rng.random() < 0.2:
            self._change("reloads", self._client.unload, name)
            del self._adapters[name]
        else:
            self._load_adapter(name)

    def _load_adapter(self, name):
        self._adapters[name] = self._reference.new_adapter(self._rng)
        self._change("reloads", self._client.load, name, Lora.from_peft(self._adapters[name]))

    def _reload_features(self):
        self._features = self._reference.new_features()
        self._change("reloads", self._client.load, "features", self._features)

    def _change(self, kind, call, *arguments):
        """Once every request has begun, so that it is known which side of the change each is on."""
        for request, stream in self._open:
            self._begin(request, stream)
        answer, stats = call(*arguments), self._client.stats()
        self.tally[f"{kind} in mid-flight"] += bool(stats.running or stats.waiting or stats.parked)
        return answer

    def _begin(self, request, stream):
        request.chunks = request.chunks or [next(stream)]

    def _random_request(self):
        """Many repeat an earlier one, but for one option, so that they may share its prefix."""
        rng = self._rng
        if self.requests and rng.random() < 0.5:
            earlier = rng.choice(self.requests[-8:])
            prompt, options = earlier.prompt, dict(earlier.options)
            changed = [rng.choice(["capture", "steer", "lora", "nothing"])]
        else:
            prompt, options = rng.choice(self._prefixes) + rng.choices(_TOKENS, k=rng.randint(1, 20)), self._sampling()
            changed = ["capture", "steer", "lora"]
        if "capture" in changed:
            options["capture"] = self._capture(len(prompt)) if rng.random() < 0.9 else None
        if "steer" in changed:
            choices = ["all", "prompt", "last_prompt", rng.sample(range(len(prompt)), 3)]
            choices += ["generated"] if options["max_tokens"] > 1 else []
            options["steer"] = [self._steer(choices) for _ in range(rng.choice([0, 0, 1, 1, 3]))]
        if "lora" in changed or options.get("lora") not in (None, *self._adapters):
            options["lora"] = rng.choice([None, *self._adapters])
        return prompt, {name: value for name, value in options.items() if value is not None}

    def _sampling(self):
        rng = self._rng
        options = {"max_tokens": rng.choice([0, 1, 8, 20, 40]), "ignore_eos": True}
        extras = [
            {"logprobs": 2},
            {"prompt_logprobs": 1},
            {"temperature": 1.0, "top_k": 3, "seed": rng.getrandbits(16)},
            # Its reply repeats itself, so that a draft has something to guess.
            {"logit_bias": dict.fromkeys(rng.sample(_TOKENS, 2), 8.0)},
        ]
        if self._info.backend == "sglang":
            del extras[2]["seed"]  # it takes none on a CPU
        for extra, chance in zip(extras, (0.3, 0.1, 0.2, 0.5), strict=True):
            options |= extra if rng.random() < chance else {}
        return options

    def _capture(self, length):
        rng, kind = self._rng, self._rng.choice(4 * ["rows"] + ["heads", "pool", "project", "features"])
        sites = self._as_wide_as_the_stream() if kind in ("project", "features") else self._sites
        sites = list(dict.fromkeys(rng.sample(sites, rng.randint(1, 4))))
        listed = sorted(rng.sample(range(length + 8), 5))
        positions = rng.choice(["all", "all", "all", "prompt", "generated", "last_prompt", listed])
        options = {"include_last": rng.random() < 0.2}
        if kind == "heads":
            sites = list(dict.fromkeys([*sites, rng.choice(sorted(self._info.heads))]))
            options["heads"] = self._heads(min(self._info.heads[site] for site in sites if site in self._info.heads))
        elif kind == "pool":
            positions, options["pool"] = "all", "mean"
        elif kind == "project":
            options["project"] = self._arrays.normal(size=(self._info.hidden_size, 3)).astype(np.float32) / 8
        elif kind == "features":
            options |= {"features": "features", "top_k": 4}
        return Capture(sites, positions, **options)

    def _steer(self, choices_of_positions):
        rng, positions = self._rng, self._rng.choice(choices_of_positions)
        if rng.random() < 0.25:
            values = {feature: rng.uniform(0, 4) for feature in rng.sample(range(48), 2)}
            return Clamp(rng.choice(self._as_wide_as_the_stream()), "features", values, positions)
        site = rng.choice([site for site in self._sites if not str(site).startswith("router_logits")])
        width, heads = self._info.sites.get(site, self._info.hidden_size), None
        if (count := self._info.heads.get(site, 0)) > 1 and rng.random() < 0.5:
            heads = self._heads(count)[: count - 1]
            width = width // count * len(heads)
        shape = (len(positions), width) if isinstance(positions, list) and rng.random() < 0.5 else (width,)
        mode = rng.choice(["add", "add", "ablate", "replace"])
        return Steer(site, self._arrays.normal(size=shape), rng.uniform(0.3, 1), positions, mode, heads)

    def _heads(self, count):
        return self._rng.sample(range(count), self._rng.randint(1, count))

    def _as_wide_as_the_stream(self):
        width = self._info.hidden_size
        return [site for site in self._sites if self._info.sites.get(site, width) == width]
