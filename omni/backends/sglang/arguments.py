"""Our settings as a command line for SGLang's launcher."""

import argparse
import difflib
from collections.abc import Mapping

from omni.backends.sglang.relay_messages import Launch
from omni.config import ServerConfig
from omni.errors import LaunchError

# SGLang would take most of the machine's memory.
_CPU_KV_TOKENS = 32_768
_DEFAULT_GPU_SHARE = 0.9
_ADAPTER_RANK = 64
_ADAPTED_MODULES = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"

# SGLang's name for each setting of ours.
_OUR_FLAGS = {
    "model_path": "--model",
    "served_model_name": "--served-model-name",
    "tp_size": "--tp",
    "device": "--device",
    "dtype": "--dtype",
    "trust_remote_code": "--trust-remote-code",
    "context_length": "--max-model-len",
    "max_running_requests": "--max-num-seqs",
    "chunked_prefill_size": "--max-num-batched-tokens",
    "max_total_tokens": "--kv-cache-tokens",
    "disable_overlap_schedule": "--no-overlap",
    "lora_paths": "--lora",
}
_REFUSED = {
    "the first rank would not see every layer": ("pp_size",),
    "the first rank would not see every request; run several servers as replicas": (
        "dp_size",
        "attn_dp_size",
        "enable_dp_attention",
        "disaggregation_mode",
    ),
    "the first rank would not hold every row": (
        "attn_cp_size",
        "enable_layernorm_sp",
        "enable_attn_tp_input_scattered",
        "enable_two_batch_overlap",
    ),
    "a step's rows would not be those of the tokens that are kept": ("speculative_algorithm", "dllm_algorithm"),
    "states come through omni-serve's plugin, for the sites in --capture-layers": (
        "enable_return_hidden_states",
        "return_hidden_states_mode",
        "enable_return_aux_hidden_states",
        "return_aux_hidden_state_layer_ids",
    ),
    "omni-serve reads prompts and makes replies itself": (
        "allow_auto_truncate",
        "grammar_backend",
        "incremental_streaming_output",
        "is_embedding",
        "preferred_sampling_params",
        "reasoning_parser",
        "skip_tokenizer_init",
        "tokenizer_worker_num",
        "tool_call_parser",
    ),
    "omni-serve gives the priorities, by its keys' weights": ("schedule_low_priority_values_first",),
    "only SGLang's own models are built from the layers that the plugin knows": ("model_impl",),
    "SGLang's own HTTP server is not started": ("api_key", "port"),
    "give each of the file's settings as its own KEY=VALUE": ("config",),
}


def passed_settings(config: ServerConfig) -> dict[str, str]:
    """What --sglang-arg holds."""
    settings = {}
    for argument in config.sglang_arg:
        key, equals, value = argument.partition("=")
        if not equals:
            raise LaunchError(f"--sglang-arg {argument} has no value: write KEY=VALUE, or KEY=true for a switch")
        if (name := key.lstrip("-").replace("-", "_")) in settings:
            raise LaunchError(f"--sglang-arg sets {name} twice: set it once")
        settings[name] = value
    return settings


def takes_adapters(config: ServerConfig) -> bool:
    """Not for --allow-load alone, since SGLang's steps are slower once they may have adapters."""
    return bool(config.lora) or passed_settings(config).get("enable_lora", "").lower() == "true"


def attention_backend(config: ServerConfig, device: str) -> str | None:
    """None leaves the choice to SGLang. Its own choice for a CPU needs AMX."""
    return passed_settings(config).get("attention_backend", "torch_native" if device == "cpu" else None)


def command_line(launch: Launch, device: str, flags: Mapping[str, argparse.Action]) -> list[str]:
    """`device` is cpu, cuda or cuda:N. `flags` are the launcher's, under each of their spellings."""
    ours = {key: str(value) for key, value in _our_settings(launch, device).items() if value is not None}
    settings = _defaults(launch.config, device) | ours
    for key, value in passed_settings(launch.config).items():
        name = _find(key, flags).dest
        if name in _OUR_FLAGS:
            raise LaunchError(f"--sglang-arg {key} is a setting of omni-serve: use {_OUR_FLAGS[name]}")
        for reason, names in _REFUSED.items():
            if name in names:
                raise LaunchError(f"--sglang-arg {key} is not supported: {reason}")
        if name in ours:
            raise LaunchError(f"--sglang-arg {key} clashes with another flag, which sets it to {ours[name]}")
        settings[key] = value
    return [word for key, value in settings.items() for word in _words(key, value, _find(key, flags))]


def _defaults(config: ServerConfig, device: str) -> dict[str, str]:
    defaults = {"log_level": "warning", "sleep_on_idle": "true"}
    if takes_adapters(config):
        defaults |= {
            "enable_lora": "true",
            "max_lora_rank": str(_ADAPTER_RANK),
            "lora_target_modules": _ADAPTED_MODULES,
        }
        defaults |= {"lora_backend": "torch_native"} if device == "cpu" else {}
    if device == "cpu" and attention_backend(config, device) == "torch_native":
        # That backend misreads a pool that is kept for windows alone.
        defaults |= {"attention_backend": "torch_native", "disable_hybrid_swa_memory": "true"}
    return defaults


def _our_settings(launch: Launch, device: str) -> dict[str, object]:
    config = launch.config
    kind, _, first_gpu = device.partition(":")
    on_cpu = kind == "cpu"
    share = config.gpu_memory_utilization
    return {
        "model_path": launch.model_folder,
        "tp_size": config.tp,
        "device": kind,
        "base_gpu_id": first_gpu or None,
        "dtype": config.dtype,
        "load_format": None if config.load_format == "auto" else config.load_format,
        "trust_remote_code": config.trust_remote_code,
        "context_length": config.max_model_len,
        "max_running_requests": config.max_num_seqs,
        "chunked_prefill_size": config.max_num_batched_tokens,
        "max_total_tokens": config.kv_cache_tokens
        or (max(_CPU_KV_TOKENS, config.max_model_len or 0) if on_cpu else None),
        # SGLang's share leaves out a step's own memory, so its choice is safer than our default.
        "mem_fraction_static": None if share == _DEFAULT_GPU_SHARE else share,
        "disable_overlap_schedule": config.overlap is False,
        "skip_tokenizer_init": not launch.has_tokenizer,
        "model_impl": "sglang",
        "grammar_backend": "xgrammar",
        "incremental_streaming_output": True,
        # Two levels, for the request of a tenant that is owed a slot.
        "enable_priority_scheduling": True,
        "default_priority_value": 0,
        "priority_scheduling_preemption_threshold": 0,
        # A compiled model wouldn't run hooks, and a prefill's graph would have to keep every row of every site.
        "enable_torch_compile": False if config.capture_layers else None,
        "cuda_graph_backend_prefill": "disabled" if config.capture_layers else None,
    }


def _find(key: str, flags: Mapping[str, argparse.Action]) -> argparse.Action:
    flag = _flag(key)
    if flag not in flags or flag == "--help":
        close = difflib.get_close_matches(flag, flags, n=1)
        hint = f"did you mean {close[0][2:]}?" if close else "`python -m sglang.launch_server --help` lists them"
        raise LaunchError(f"--sglang-arg {key} is no setting of SGLang: {hint}")
    return flags[flag]


def _words(key: str, value: str, action: argparse.Action) -> list[str]:
    flag = _flag(key)
    if action.nargs in ("+", "*"):
        return [flag, *value.split(",")]
    if action.nargs != 0:
        return [f"{flag}={value}"]
    if value.lower() not in ("true", "false"):
        raise LaunchError(f"--sglang-arg {key} is a switch: its value is true or false, not {value!r}")
    if value.lower() == "true":
        return [flag]
    return [f"--no-{flag[2:]}"] if isinstance(action, argparse.BooleanOptionalAction) else []


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
