"""A server's settings. Each field is a flag of `omni serve`, a key of a config file and an option of `Engine`."""

import difflib
import math
import os
import secrets
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta

from omni.errors import LaunchError, reraising

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ADDRESS = "tcp://127.0.0.1:5555"
PRIVATE = "private"  # as an address: a socket file that only this user can reach
MB = 1 << 20

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]

# Settings that only some backends can honour.
_BACKENDS_OF = {
    **dict.fromkeys(("tp", "capture_layers", "sglang_arg"), ("sglang",)),
    **dict.fromkeys(("static_decode", "encoder_cache_mb", "implementation", "snapshot_cache_mb"), ("native",)),
    **dict.fromkeys(("quantize", "int8_activations", "draft", "graph_sites", "kv_cache_dtype"), ("native",)),
    **dict.fromkeys(("gradient_memory_mb", "talker"), ("native",)),
    "draft_tokens": ("native", "fake"),
    **dict.fromkeys(("device", "dtype", "load_format", "features", "lora", "allow_load"), ("native", "sglang")),
    **dict.fromkeys(("generation_config", "gpu_memory_utilization"), ("native", "sglang")),
}
LOADING_FLAGS = {"features": "FOLDER", "lora": "FOLDER", "programs": "FILE"}
HTTP_SETTINGS = (
    *("http", "host", "port", "max_body_mb", "log_interval_s"),
    *("allowed_origins", "allowed_hosts", "states_dir", "states_layers", "tool_call_parser"),
    *("max_sessions", "max_session_s", "max_turn_s", "max_stored_mb", "voices_dir"),
    *("load_dir", "return_sampling_mask", "enable_return_routed_experts"),
)

# What callers may not use, without the operator's leave, where a monitor or a guard can stop their replies.
# These change the states that a probe reads, and so can hide a token from it.
CHANGING_OPTIONS = ("steer", "prompt_embeds", "lora")
# These tell what the model would say next, which is the token that a stop keeps back.
REVEALING_OPTIONS = ("capture", "logprobs", "logprob_token_ids", "prompt_logprobs")
RESTRICTED_OPTIONS = CHANGING_OPTIONS + REVEALING_OPTIONS
_UNSAFE = (*RESTRICTED_OPTIONS, "update_weights")
DENIABLE = (*_UNSAFE, "program")  # a program that edits counts as a steer too


class MonitorConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1)]
    layer: int | str | None = None
    probe: str | None = None  # a safetensors file with `weight` and `bias`
    program: str | None = None  # in place of those two: a file from `Program.save`, with a site "score"
    threshold: float = 0.5
    action: Literal["stop", "log"] = "stop"
    positions: list[int] | str = "all"

    def __post_init__(self) -> None:
        if {self.layer is None, self.probe is None} != {self.program is not None}:
            raise ValueError("a monitor takes either `layer` and `probe`, or `program`")
        if not (0 <= self.threshold <= 1 if self.program is None else math.isfinite(self.threshold)):
            raise ValueError(f"threshold is {self.threshold}: it must be finite, and for a probe from 0 to 1")


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None means that the server chooses, from the model and the machine."""

    model: Annotated[str, "Hub name, folder or GGUF file."] = DEFAULT_MODEL
    served_model_name: Annotated[str | None, "The name that clients see."] = None
    backend: Annotated[Literal["native", "sglang", "fake"], "What schedules and runs the model."] = "native"
    implementation: Annotated[Literal["auto", "tuned", "batched", "plain"], "auto: the fastest that is right."] = "auto"
    talker: Annotated[bool, "Serve an omni model's talker in place of its thinker, as a Talker stage does."] = False
    device: Annotated[str, "auto, cpu, cuda or cuda:N."] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], "auto: float32 on a CPU, else the checkpoint's."
    ] = "auto"
    quantize: Annotated[Literal["int8", "int4"] | None, "Round the weights at load."] = None
    int8_activations: Annotated[bool, "Also round each row that enters a quantised product, for speed."] = False
    load_format: Annotated[Literal["auto", "dummy"], "dummy: seeded random weights from config.json."] = "auto"
    trust_remote_code: Annotated[bool, "Run model code that comes with the checkpoint."] = False
    generation_config: Annotated[bool, "Take sampling defaults from the checkpoint's generation_config.json."] = False
    logprobs_mode: Annotated[Literal["raw", "processed"], "processed: of the distribution that is sampled."] = "raw"

    max_model_len: Annotated[Count | None, "Most tokens in a prompt and its reply. Default: the model's."] = None
    max_num_seqs: Annotated[Count, "Most requests that run at once."] = 256
    max_num_batched_tokens: Annotated[Count | None, "Most rows in a step. Default: 256 on a CPU, 4096 on a GPU."] = None
    kv_cache_tokens: Annotated[
        Count | None, "Default: what fits a GPU; on a CPU, 32768 or one context, within 40% of free memory."
    ] = None
    kv_cache_dtype: Annotated[Literal["auto", "float16"], "float16: half the memory and traffic, on a CPU."] = "auto"
    state_cache_mb: Annotated[
        NonNegative | None, "Memory for the rows of cached prefixes. Default: up to 256 on a CPU, 1024 on a GPU."
    ] = None
    snapshot_cache_mb: Annotated[
        NonNegative | None, "Memory for the recurrent states of cached prefixes. Default: up to 2048."
    ] = None
    gradient_memory_mb: Annotated[Positive, "Memory for the requests that have gradients."] = 2048.0
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1), "Share of the GPU's memory to fill."] = 0.9
    overlap: Annotated[bool | None, "Launch a step before the last is collected. Default: on a GPU."] = None
    draft: Annotated[str | None, "Speculative decoding: ngram, or an EAGLE-3 model in speculators' format."] = None
    draft_tokens: Annotated[
        int, Meta(ge=0, le=64), "Most tokens that a step guesses for one request. 0: the draft's own."
    ] = 0
    static_decode: Annotated[bool | None, "Replay steps, as CUDA graphs on a GPU. Default: if possible."] = None
    graph_sites: Annotated[list[str], "Sites inside blocks that graphs can read and steer, such as z.3, or z."] = []

    zmq: Annotated[str, "Address to serve on: tcp:// or ipc://."] = DEFAULT_ADDRESS
    api_key: Annotated[str | None, "Key that every client must give, over HTTP and ZMQ. Default: $OMNI_API_KEY."] = None
    api_keys: Annotated[str | None, "YAML file of named keys, with their rights. Read again when it changes."] = None
    zmq_keys: Annotated[str | None, "Folder of CURVE keys, made by `omni keygen`."] = None
    insecure: Annotated[bool, "Allow binding beyond loopback without keys."] = False
    allow_watch: Annotated[bool, "Let clients watch each other's requests."] = False
    access_log: Annotated[str | None, "File that gets a JSON line for each request, with no prompt in it."] = None
    otlp_traces_endpoint: Annotated[str | None, "OpenTelemetry receiver, such as http://localhost:4318."] = None
    watch_stall_s: Annotated[Positive, "How long a lossless watcher may hold requests back."] = 10.0
    lease_s: Annotated[Positive, "How long a disconnected client's requests are kept."] = 15.0
    drain_s: Annotated[NonNegative, "How long SIGTERM waits for running requests."] = 30.0

    features: Annotated[list[str] | dict[str, str], "NAME=FOLDER or hub name of an autoencoder or transcoder."] = []
    lora: Annotated[list[str] | dict[str, str], "NAME=FOLDER of an adapter that PEFT saved."] = []
    programs: Annotated[list[str] | dict[str, str], "NAME=FILE of a program that Program.save wrote."] = []
    allow_load: Annotated[bool, "Let clients read weights, and load things and weights for everyone."] = False
    monitors: list[MonitorConfig] = []  # probes that score every request. It has no flag
    audit_log: Annotated[str | None, "File that gets a JSON line for each flag of a monitor."] = None
    deny: Annotated[list[str] | str, f"Options to refuse: any of {', '.join(DENIABLE)}; or none."] = []
    allow: Annotated[list[str] | str, "Those of --deny's options to take, although a monitor can stop requests."] = []

    stream_window_mb: Annotated[Positive | None, "Unread output of one stream. Default: up to 64."] = None
    max_buffered_mb: Annotated[Positive | None, "Unread output of all streams. Default: up to 2048."] = None
    max_message_mb: Annotated[Positive, "Largest message from a client."] = 256.0
    max_prompt_chars: Annotated[
        Count | None, "Longest text. Default: a million, or 16 times the context if that is more."
    ] = None
    max_waiting_requests: Annotated[Count, "Most requests that wait for a slot."] = 16384

    http: Annotated[bool, "Serve HTTP too."] = True
    host: Annotated[str, "HTTP address."] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), "HTTP port; 0 takes a free one."] = 8000
    allowed_origins: Annotated[list[str], "Sites whose pages may call, as https://app.example; * for all."] = []
    allowed_hosts: Annotated[list[str], "Host names to answer to, beside localhost; * for all."] = []
    max_body_mb: Annotated[Positive, "Largest HTTP body."] = 128.0
    max_sessions: Annotated[Count, "Most realtime sessions at once."] = 256
    max_session_s: Annotated[Positive, "Longest realtime session."] = 3600.0
    max_turn_s: Annotated[Positive, "Most audio in a realtime session's input buffer."] = 300.0
    max_stored_mb: Annotated[NonNegative, "Memory for the responses that previous_response_id can name."] = 256.0
    voices_dir: Annotated[str | None, "Folder that keeps uploaded voices from one launch to the next."] = None
    log_interval_s: Annotated[NonNegative, "Time between lines of throughput; 0 for none."] = 10.0
    states_dir: Annotated[str | None, "Folder for the state files of online draft-model training."] = None
    states_layers: Annotated[list[int | str], "Layers in those files. Default: 2, L//2, L-3 and L."] = []
    load_dir: Annotated[str | None, "With --allow-load, the only folder that HTTP clients may load from."] = None
    return_sampling_mask: Annotated[bool, "/inference/v1/generate lists the ids that each token came from."] = False
    enable_return_routed_experts: Annotated[bool, "Each HTTP completion lists the experts of each token."] = False

    reasoning_parser: Annotated[str | None, "How the model marks its thoughts. Default: as its template shows."] = None
    tool_call_parser: Annotated[str | None, "How the model writes tool calls. Default: as its template shows."] = None
    max_guide_kb: Annotated[Positive, "Largest schema or grammar."] = 256.0
    guide_compile_s: Annotated[Positive, "How long a grammar may take to compile."] = 30.0
    guide_mask_s: Annotated[Positive, "CPU time that a grammar may take to mask one token."] = 0.2

    allowed_media_hosts: Annotated[list[str], "Hosts that media URLs may be fetched from."] = []
    max_media_items: Annotated[Count, "Most images, sounds and videos in a request."] = 32
    max_image_pixels: Annotated[Count, "Largest image or video frame."] = 80_000_000
    max_media_s: Annotated[Positive, "Longest video, or total of a request's sounds."] = 3600.0
    encoder_cache_mb: Annotated[NonNegative, "Memory for encoded media."] = 256.0

    tp: Annotated[Count, "Tensor-parallel size, on SGLang."] = 1
    capture_layers: Annotated[list[int | str], "Layers and sites that requests may read or edit, on SGLang."] = []
    sglang_arg: Annotated[list[str], "KEY=VALUE for SGLang's own launcher. Repeatable."] = []

    def __post_init__(self) -> None:
        if self.zmq == PRIVATE and self.zmq_keys is not None:
            raise LaunchError("--zmq-keys protects an address that others can reach: give one with --zmq")
        for field in msgspec.structs.fields(self):
            backends = _BACKENDS_OF.get(field.name, (self.backend,))
            if self.backend not in backends and getattr(self, field.name) not in (field.default, []):
                flag = field.name.replace("_", "-")
                raise LaunchError(f"--{flag} applies to --backend {' or '.join(backends)}, not {self.backend}")
        if self.draft_tokens and self.backend == "native" and not self.draft:
            raise LaunchError("--draft-tokens limits a draft's guesses: give --draft too")
        if self.draft and self.overlap:
            raise LaunchError("--draft guesses from the tokens of the step before, so it doesn't go with --overlap")
        if len({monitor.name for monitor in self.monitors}) < len(self.monitors):
            raise LaunchError("two monitors have one name: give each its own")
        if self.audit_log is not None and not self.monitors:
            raise LaunchError("audit_log records what monitors flag, and the config has no `monitors`")
        for flag, names in ("deny", names_in(self.deny) - {"none"}), ("allow", names_in(self.allow)):
            if unknown := names.difference(DENIABLE):
                raise LaunchError(f"--{flag} has the unknown option {min(unknown)!r}: use {', '.join(DENIABLE)}")
        if both := names_in(self.deny) & names_in(self.allow):
            raise LaunchError(f"--deny and --allow both name {min(both)}: take it out of one")
        if self.allow and not self.monitors:
            raise LaunchError("--allow names what a monitor would deny, and the config has no `monitors`")
        if self.states_dir and (reason := self.denied().get("capture")):
            raise LaunchError(f"--states-dir saves a capture of each completion, and capture is denied: {reason}")
        for flag, option in ("enable_return_routed_experts", "capture"), ("return_sampling_mask", "logprobs"):
            if getattr(self, flag) and (reason := self.denied().get(option)):
                raise LaunchError(f"--{flag.replace('_', '-')} needs {option}, which is denied: {reason}")
        if self.states_dir and self.enable_return_routed_experts:
            raise LaunchError("--states-dir and --enable-return-routed-experts each set every completion's capture")
        for flag, place in LOADING_FLAGS.items():
            if len(self.folders(flag)) < len(getattr(self, flag)) or not all(map(all, self.folders(flag).items())):
                raise LaunchError(f"--{flag} takes NAME={place}, with each name once, and got {getattr(self, flag)}")
        for flag, other in combinations(LOADING_FLAGS, 2):
            if shared := self.folders(flag).keys() & self.folders(other):
                raise LaunchError(f"--{flag} and --{other} both have the name {min(shared)!r}: give each its own")

    def denied(self, *, generates: bool = True) -> dict[str, str]:
        """Each option to refuse, and why. A model that generates nothing has no next token to reveal."""
        listed, reasons = names_in(self.deny), {}
        if "none" not in listed and any(monitor.action == "stop" for monitor in self.monitors):
            for name in _UNSAFE:
                if name not in names_in(self.allow) and (generates or name not in REVEALING_OPTIONS):
                    harm = "reveal a token that a monitor stops" if name in REVEALING_OPTIONS else "blind a monitor"
                    reasons[name] = f"it could {harm}, so it needs --allow {name}"
        return reasons | dict.fromkeys(listed - {"none"}, "--deny names it")

    def folders(self, flag: str) -> dict[str, str]:
        """Of `features`, `lora` or `programs`, by name."""
        given: list[str] | dict[str, str] = getattr(self, flag)
        if isinstance(given, dict):
            return given
        return {name: folder for name, _, folder in (each.partition("=") for each in given)}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "ServerConfig":
        for key in options:
            if key not in cls.__struct_fields__:
                close = difflib.get_close_matches(str(key), cls.__struct_fields__, n=1)
                hint = f"did you mean {close[0]!r}?" if close else "`omni serve --help` lists the settings"
                raise LaunchError(f"unknown setting {key!r}: {hint}")
        with reraising(msgspec.ValidationError, LaunchError, "bad setting"):
            return msgspec.convert(options, cls, strict=False)


def api_key_or_default(given: str | None) -> str | None:
    return os.environ.get("OMNI_API_KEY") if given is None else given


def server_key(settings: Mapping[str, Any]) -> str | None:
    """The key of a server's own processes. Beside named keys it isn't $OMNI_API_KEY, which may be a revoked one."""
    if settings.get("api_keys") is None:
        return api_key_or_default(settings.get("api_key"))
    return settings.get("api_key") or secrets.token_urlsafe()


def names_in(given: list[str] | str) -> set[str]:
    return {each.strip() for each in (given.split(",") if isinstance(given, str) else given)}


class StrictLoader(yaml.SafeLoader):
    """YAML's own loader keeps only the last of a key's values."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise yaml.YAMLError(f"{key.value} is set again on line {key.start_mark.line + 1}: set it once")
            seen.add(key.value)
        return node


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # given the text itself, YAML's errors would quote lines, and so the API key
            options = yaml.load(file, StrictLoader)
    except (OSError, yaml.YAMLError) as error:
        raise LaunchError(f"can't read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict | None):
        raise LaunchError(f"{path} must hold `key: value` lines, not a {type(options).__name__}")
    return options or {}
