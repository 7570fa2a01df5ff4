"""Our own scheduler and kernels, on a CPU or one GPU: loads a model, and sizes everything around it."""

import msgspec
import torch

from omni.backends.interface import BackendContext
from omni.backends.step_loop import StepLoop
from omni.checkpoint import Checkpoint
from omni.config import MB, ServerConfig
from omni.errors import LaunchError
from omni.kernels import kernels_for
from omni.kernels.interface import BLOCK_SIZE, AcceleratorKernels, Kernels
from omni.kernels.masks import full_bitmask
from omni.kernels.upload import upload
from omni.models import checkpoint_dtype, load_model
from omni.models.interface import Model
from omni.models.live_weights import Rounding
from omni.models.notebook import Notebook
from omni.models.pooling import add_lower_casing
from omni.models.weights_id import WeightDigests, config_id, watch_weight_files
from omni.program.model_sites import ModelSites
from omni.runner import devices
from omni.runner.devices import out_of_memory
from omni.runner.drafts import load_drafter
from omni.runner.encoder_cache import EncoderCache
from omni.runner.runner import ModelRunner
from omni.runner.versions import WeightVersions
from omni.runner.warm_up import GraphSettings, warm_up
from omni.runtime.tuning import return_freed_memory
from omni.tokenizer.pretrained import FrameTokenizer, load_tokenizer
from omni.transport.info import Info
from scheduling.core.running import SchedulerConfig

# Enough rows to run the weight products at full rate. More would only lengthen the gaps between others' tokens.
_STEP_ROWS = {"cpu": 256, "cuda": 4096}
_ENCODER_STEP_ROWS = {"cpu": 512, "cuda": 8192}
_BITS: dict[str | None, int] = {"int8": 8, "int4": 4}
_RUN_ROWS = 1280  # of an image whose rows see one another, and so share a step. Gemma 4's largest has 1,120
_CPU_WARM_UP_ROWS = 4
_ENCODER_WORK_MB = 1024  # left free on a GPU for a media encoder or a codec, which the warm-up doesn't run
_MIXER_GRAPH_MB = 1024  # more for a hybrid's graphs, which hold a group's states and the temporaries made from them
_SMALLER_STEPS = "lower --max-num-batched-tokens or --max-num-seqs"


def open_model(config: ServerConfig, *, remembers: bool = True) -> tuple[Checkpoint, Kernels, Model]:
    checkpoint = Checkpoint.open(config.model)
    device = devices.choose_device(config.device)
    dtype = devices.choose_dtype(config.dtype, device, checkpoint_dtype(checkpoint))
    if config.quantize and checkpoint.quantization_config and checkpoint.gguf is None:
        raise LaunchError(f"--quantize rounds plain weights, and those of {config.model} are quantized already")
    if config.int8_activations and device.type != "cpu":
        raise LaunchError("--int8-activations applies to a CPU's kernels: on a GPU, leave it out")
    if config.kv_cache_dtype != "auto" and device.type != "cpu":
        raise LaunchError("--kv-cache-dtype applies to a CPU's pages: on a GPU, they have the model's --dtype")
    kv_dtype = torch.float16 if config.kv_cache_dtype == "float16" else torch.float32
    kernels = kernels_for(device, dtype, int8_activations=config.int8_activations, kv_dtype=kv_dtype)
    rounding = Rounding(_BITS.get(config.quantize), to_bfloat16=dtype is not kernels.dtype)
    with out_of_memory("loading the weights", "use a 16-bit --dtype, or several GPUs with --backend sglang --tp N"):
        model = load_model(
            checkpoint,
            kernels,
            dummy=config.load_format == "dummy",
            trust_remote_code=config.trust_remote_code,
            max_model_len=config.max_model_len,
            implementation=config.implementation,
            rounding=rounding,
            remembers=remembers,
            talker=config.talker,
        )
    if config.quantize and not model.weights.has_integers:
        raise LaunchError(
            f"--quantize rounds inputs in groups of 32, and no weight of {config.model} divides into those"
        )
    if config.int8_activations and not model.weights.has_integers:
        raise LaunchError("--int8-activations needs weights that are integers: add --quantize int8 or int4")
    if config.kv_cache_dtype != "auto" and (model.implementation == "plain" or not model.decoder.kv_bytes_per_token):
        raise LaunchError(f'--kv-cache-dtype applies to pages, and this "{model.implementation}" model keeps none')
    return_freed_memory()
    return checkpoint, kernels, model


def load(context: BackendContext) -> StepLoop:
    config = context.config
    check_files_unchanged = watch_weight_files(config.model)
    checkpoint, kernels, model = open_model(config)
    device = kernels.device
    dtype = kernels.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    digests = _digests_of(config, checkpoint, device, dtype, model.weights.pooled_head_names)
    check_files_unchanged()
    if config.snapshot_cache_mb is not None and model.decoder.recurrent is None:
        raise LaunchError(f"--snapshot-cache-mb applies to models with a recurrent state, and {config.model} has none")
    if (speaker := model.speaker) is None:
        tokenizer = load_tokenizer(checkpoint, model.processor, trust_remote_code=config.trust_remote_code)
    else:
        _check_for_speech(config)
        tokenizer = FrameTokenizer(checkpoint, speaker.stop_token_ids)
    if model.pooling.lower_case and tokenizer.has_text:
        add_lower_casing(tokenizer.auto.backend_tokenizer)
    decoder = model.decoder
    max_model_len = config.max_model_len or decoder.max_positions
    sites = ModelSites(
        backend=config.backend,
        implementation=model.implementation,
        dtype=str(dtype).removeprefix("torch."),
        num_layers=decoder.num_layers,
        hidden_size=decoder.hidden_size,
        final_size=None if decoder.final_size == decoder.hidden_size else decoder.final_size,
        vocab_size=decoder.vocab_size,
        sites=decoder.sites.widths,
        heads=decoder.sites.heads,
        attention=decoder.sites.attention,
        aliases=decoder.sites.aliases,
        altered=decoder.sites.altered,
        encoder=model.encoder,
        pooled_head=model.pooled_head,
    )
    graphs = GraphSettings(config, model, sites)
    if model.causal:
        runner, scheduling = _prepare_runner(config, model, sites, max_model_len, graphs.num_bytes)
    else:
        runner, scheduling = _prepare_encoder_runner(config, model, sites, max_model_len)
    graph_faults = graphs.record(runner, scheduling, _source_rows(model) + max_model_len)
    in_use, kernel_faults = _finish_self_check(model, kernels)
    reruns = decoder.reruns and msgspec.structs.replace(decoder.reruns, max_rows=scheduling.max_num_batched_tokens)
    info = Info(
        **msgspec.structs.asdict(msgspec.structs.replace(sites, reruns=reruns)),
        model=config.served_model_name or config.model,
        revision="dummy" if config.load_format == "dummy" else checkpoint.revision,
        weights_id=digests.weights_id,
        config_id=config_id(checkpoint),
        takes_adapters=graphs.takes_adapters,
        max_model_len=max_model_len,
        max_num_seqs=scheduling.max_num_seqs,
        kv_cache_tokens=scheduling.num_blocks * BLOCK_SIZE,
        device=str(device),
        quantization=config.quantize or (checkpoint.quantization_config or {}).get("quant_method"),
        arithmetic=kernels.arithmetic,
        kernels=in_use,
        replayed_sizes=runner.forward.replayed_sizes,
        fallbacks=kernel_faults + graph_faults,
        short_context=model.short_context,
        generates=model.has_head,
        pooling=model.pooling.mode,
        prompts=model.pooling.prompts,
        normalizes=model.pooling.normalizes,
        media=list(model.processor.placeholders) if model.processor else ["audio"] * bool(model.transcription),
        transcription=model.transcription,
        speech=None if speaker is None else speaker.info,
    )
    overlap = device.type == "cuda" and not (config.draft or speaker) if config.overlap is None else config.overlap
    runner.versions = WeightVersions(model.weights, digests, checkpoint, runner.forget_graphs)
    return StepLoop(context, info, tokenizer, scheduling, runner, overlap=overlap, prompter=model.prompter)


def _check_for_speech(config: ServerConfig) -> None:
    reasons = {
        "draft": "guesses tokens",
        "overlap": "launches a step before its input is known",
        "monitors": "hold back only text",
        "states_dir": "saves the states of text",
    }
    for name, reason in reasons.items():
        if getattr(config, name):
            raise LaunchError(f"{name} {reason}, and {config.model} writes frames of sound: leave it out")


def _digests_of(
    config: ServerConfig, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, head_names: set[str]
) -> WeightDigests:
    if config.load_format == "dummy":
        return WeightDigests.of_dummy(checkpoint, f"native on {device.type}", dtype, config.quantize)
    if head_names:  # a notebook doesn't follow the files of Dense modules
        return WeightDigests.read(checkpoint, dtype, config.quantize, head_names)
    notebook = Notebook(checkpoint, ("digests", dtype))
    if (stored := notebook.recall(dict[str, str])) is None:
        notebook.keep(stored := dict(WeightDigests.read(checkpoint, dtype).stored))
    return WeightDigests(stored, dtype, config.quantize)


def _finish_self_check(model: Model, kernels: Kernels) -> tuple[dict[str, str], list[str]]:
    """The kernels in use, and the faults. The warm-up has run every kernel but that of guides' masks."""
    if not isinstance(kernels, AcceleratorKernels):
        return {}, []
    if model.has_head:
        logits = torch.zeros(1, model.decoder.vocab_size, device=kernels.device)
        kernels.mask_logits(logits, upload(full_bitmask(*logits.shape), kernels.device))
    return dict(kernels.in_use), list(kernels.faults)


def _source_rows(model: Model) -> int:
    """Of a span that holds the longest source, and the decoder's first row."""
    return model.encoder.blank_source(model.encoder.max_positions).origin + 1 if model.encoder else 0


def _prepare_runner(
    config: ServerConfig, model: Model, sites: ModelSites, max_model_len: int, graph_bytes: int
) -> tuple[ModelRunner, SchedulerConfig]:
    device, dtype = model.weights.kernels.device, model.weights.kernels.dtype
    decoder, on_gpu = model.decoder, device.type == "cuda"
    cache_bytes = int(config.encoder_cache_mb * MB)
    encoder = None if model.media_encoder is None else EncoderCache(model.media_encoder, cache_bytes, device)
    if config.static_decode and on_gpu and not decoder.graph_safe:
        raise LaunchError(f"--static-decode: {config.model} runs Python in every step, so it has no CUDA graph")
    max_rows = config.max_num_batched_tokens or _STEP_ROWS[device.type]
    max_num_seqs, recurrent = devices.fit_recurrent_states(config, device, decoder.recurrent)
    drafter = load_drafter(config, model, max_num_seqs) if config.draft else None
    run_rows = _RUN_ROWS if model.processor and model.processor.bidirectional_kinds else 0
    source_rows = _source_rows(model)
    state_block_bytes = BLOCK_SIZE * decoder.hidden_size * dtype.itemsize
    scheduling = SchedulerConfig(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_rows,
        recurrent=recurrent,
        max_guesses=drafter.max_guesses if drafter else 0,
        max_run_rows=max(max_rows, run_rows, source_rows) if run_rows or source_rows else 0,
        num_blocks=0,  # until the warm-up has shown what a step takes
        block_size=BLOCK_SIZE,
        num_state_blocks=devices.state_cache_bytes(config, device) // state_block_bytes,
        state_block_bytes=state_block_bytes,
    )
    with out_of_memory("trying the largest step", f"{_SMALLER_STEPS}, or --state-cache-mb"):
        runner = ModelRunner(model, scheduling, encoder, drafter)
        if on_gpu:
            torch.cuda.empty_cache()  # what loading left over, so that only a step's own memory is set aside
            warm_up(runner, model, sites, max_rows, max_num_seqs, max_model_len)
        else:
            warm_up(runner, model, sites, min(max_rows, _CPU_WARM_UP_ROWS), min(max_num_seqs, 2), max_model_len)

    reserved = graph_bytes + (_ENCODER_WORK_MB * MB if on_gpu and (encoder or model.speaker) else 0)
    reserved += recurrent.snapshot_bytes + max_num_seqs * recurrent.bytes_per_request * (not on_gpu) if recurrent else 0
    reserved += _MIXER_GRAPH_MB * MB if on_gpu and recurrent and decoder.graph_safe else 0
    token_bytes = decoder.kv_bytes_per_token + (drafter.kv_bytes_per_token if drafter else 0)
    num_tokens = devices.kv_cache_tokens(config, device, token_bytes, source_rows + max_model_len, reserved)
    num_blocks = -(-num_tokens // BLOCK_SIZE)
    if num_blocks < 1:
        raise LaunchError(f"no memory is left for the KV cache: raise --gpu-memory-utilization, or {_SMALLER_STEPS}")
    with out_of_memory("allocating the KV cache", "lower --kv-cache-tokens or --gpu-memory-utilization"):
        scheduling = msgspec.structs.replace(scheduling, num_blocks=num_blocks)
        runner.allocate_cache(scheduling)
    return runner, scheduling


def _prepare_encoder_runner(
    config: ServerConfig, model: Model, sites: ModelSites, max_model_len: int
) -> tuple[ModelRunner, SchedulerConfig]:
    device = model.weights.kernels.device
    for name in ("kv_cache_tokens", "state_cache_mb", "static_decode", "draft"):
        if getattr(config, name):
            raise LaunchError(f"--{name.replace('_', '-')} applies to decoders, and {config.model} is an encoder")
    max_rows = config.max_num_batched_tokens or max(_ENCODER_STEP_ROWS[device.type], max_model_len)
    if max_rows < max_model_len:
        raise LaunchError(
            f"--max-num-batched-tokens is {max_rows}, but an encoder reads each prompt in one step: "
            f"raise it to {max_model_len}, or lower --max-model-len"
        )
    scheduling = SchedulerConfig(
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=max_rows,
        num_blocks=config.max_num_seqs * -(-max_model_len // BLOCK_SIZE),  # they hold nothing, so never run short
        block_size=BLOCK_SIZE,
        causal=False,
    )
    with out_of_memory("trying the largest step", _SMALLER_STEPS):
        runner = ModelRunner(model, scheduling)
        warm_up(runner, model, sites, max_rows if device.type == "cuda" else 2, 2, max_model_len)
    return runner, scheduling
