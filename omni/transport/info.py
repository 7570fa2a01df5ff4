"""What a server says about its model."""

from functools import partial
from typing import Literal, Self

import msgspec

from omni.options.prompts import Prompts
from omni.options.sampling import LogprobsMode
from omni.options.speech import SpeechInfo
from omni.options.transcription import TranscriptionInfo
from omni.program.binding import BoundProgram
from omni.program.model_sites import ModelSites
from omni.program.program import Program
from omni.transport.caller import Caller


class LoadedProgram(msgspec.Struct, frozen=True):
    digest: str
    sites: dict[str, int]  # the width of each new one
    applies_everywhere: bool  # whether its positions are "all"
    edits: bool = False


class Info(ModelSites, frozen=True, kw_only=True):
    """What a server serves. It follows updates of the weights, and whatever clients load."""

    model: str
    max_model_len: int
    max_num_seqs: int
    kv_cache_tokens: int
    device: str
    quantization: str | None = None  # "int8" or "int4" from --quantize, or the checkpoint's own format
    arithmetic: str | None = None  # what the weight products compute in: a dtype, or "int8" with --int8-activations
    kernels: dict[str, str] = {}  # on a GPU, whose kernel each operation runs on: "triton", "plain" and so on
    replayed_sizes: list[int] = []  # the rows of a GPU's graphs, or the most that a CPU's recordings take
    fallbacks: list[str] = []  # what failed the start-up self-check, and what is used instead
    weights_version: int = 0  # how many updates the server has taken since its launch
    weights_id: str | None = None  # a digest of the weights' values. None for a pipeline that has no model
    adapter_ids: dict[str, str] = {}  # a digest of each loaded adapter, by its name
    programs: dict[str, LoadedProgram] = {}  # by name
    loaded_at_launch: list[str] = []  # the names of adapters, autoencoders and programs
    takes_adapters: bool = False  # it has some, or clients may load them
    config_id: str | None = None  # a digest of the checkpoint's config, tokenizer and template files
    short_context: int | None = None  # under long RoPE, what a prompt no longer than this must stay within
    generates: bool = True  # false for a model with no LM head, which only reads prompts
    pooling: Literal["mean", "first", "last"] = "mean"  # which final states make an embedding
    normalizes: bool = True
    prompts: Prompts = Prompts()
    revision: str | None = None  # the hub commit of the model
    sampling_defaults: dict[str, float] = {}  # the checkpoint's, with --generation-config
    logprobs_mode: LogprobsMode = "raw"  # of a request that names none
    stages: dict[str, str] = {}  # of a pipeline: each stage's name, and its role
    media: list[str] = []  # the kinds that it reads: "image", "audio" and "video"
    transcription: TranscriptionInfo | None = None  # of a Whisper
    speech: SpeechInfo | None = None  # of a model that speaks
    max_running: int | None = None  # the most requests that this client's key may have under way

    def seen_by(self, caller: Caller) -> Self:
        """With its key's limit, and without the names that are not for it to use."""
        if not caller.name or not (caller.max_running or self.loaded_at_launch or self.adapter_ids or self.programs):
            return self
        sees = partial(caller.sees, loaded_at_launch=self.loaded_at_launch)
        return msgspec.structs.replace(
            self,
            adapter_ids={name: each for name, each in self.adapter_ids.items() if sees(name)},
            programs={name: each for name, each in self.programs.items() if sees(name)},
            loaded_at_launch=list(filter(sees, self.loaded_at_launch)),
            max_running=caller.max_running,
        )

    def digest_of(self, program: Program | str | None) -> str | None:
        """None for a name that isn't loaded."""
        found = self.programs.get(program) if isinstance(program, str) else program
        return None if found is None else found.digest

    def with_program(self, program: Program | str | None) -> Self:
        """With the program's new sites beside the model's. Raises a `ValueError` if a request couldn't have it."""
        if isinstance(program, str):
            if program not in self.programs:
                raise ValueError(f"no program named {program!r:.100} is loaded: this server has {list(self.programs)}")
            return self.with_sites(self.programs[program].sites)
        return self if program is None else self.with_sites(BoundProgram(program, self).widths)
