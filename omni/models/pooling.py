"""How a checkpoint's sentence-transformers files say that its states become an embedding.

Each file has a struct here. A key that it lacks, or a value that its type rules out, would change the embedding.
"""

import posixpath
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from tokenizers import Tokenizer, normalizers

from omni.checkpoint import Checkpoint
from omni.errors import reraising
from omni.models.config import UnsupportedError, is_classifier, refusing
from omni.options.prompts import Prompts

Mode = Literal["mean", "first", "last"]
File = TypeVar("File")

# As the older files name them, then the newer.
_MODES: dict[str, Mode] = {"mean_tokens": "mean", "cls_token": "first", "lasttoken": "last"}
_MODES |= {"mean": "mean", "cls": "first"}
_MODULES, _MODEL = "modules.json", "config_sentence_transformers.json"
_SETTINGS = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """A field of the type `Any` has no effect on an embedding."""


class Dense(_Strict, frozen=True):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class Pooling(NamedTuple):
    mode: Mode = "mean"
    normalizes: bool = True
    max_length: int | None = None  # that the model was trained to embed
    lower_case: bool = False
    prompts: Prompts = Prompts()
    is_declared: bool = False  # by a Pooling module. Then it is an embedding model, whatever head it has
    dense: Sequence[tuple[str, Dense]] = ()  # each with its folder
    activation: str | None = None  # of a cross-encoder's scores: a class of torch's, by its whole name


class _Module(_Strict, frozen=True):
    type: str
    path: str
    idx: Any = None
    name: Any = None
    kwargs: Any = None  # the arguments of `encode` that it may be given


class _Model(_Strict, frozen=True):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None
    keep_in_fp32_modules: Any = None
    similarity_fn_name: Any = None
    requirements: Any = None
    version: Any = msgspec.field(name="__version__", default=None)


class _LoadingOptions(_Strict, frozen=True):
    """What is passed on to transformers, for the model, its config or its tokenizer."""

    model_max_length: int | None = None
    add_pooling_layer: Any = None
    attn_implementation: Any = None
    dtype: Any = None
    torch_dtype: Any = None
    padding_side: Any = None
    trust_remote_code: Any = None
    use_cache: Any = None


class _Modality(_Strict, frozen=True):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]
    format: Any = None


class _Settings(_Strict, frozen=True):
    max_seq_length: int | None = None
    do_lower_case: bool | None = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: dict[str, _Modality] = {}
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    processing_kwargs: _Strict | None = None
    query_expansion: None = None
    tokenizer_name_or_path: None = None
    model_kwargs: _LoadingOptions | None = None
    processor_kwargs: _LoadingOptions | None = None
    config_kwargs: _LoadingOptions | None = None
    model_args: _LoadingOptions | None = None  # these three are the older names of those
    tokenizer_args: _LoadingOptions | None = None
    config_args: _LoadingOptions | None = None
    query_length: Any = None  # where `encode_query` cuts a text, as the next is for `encode_document`
    document_length: Any = None
    unpad_inputs: Any = None
    backend: Any = None


class _Pooler(_Strict, frozen=True):
    pooling_mode: str | list[str] | None = None
    pooling_mode_cls_token: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False
    include_prompt: bool = True
    embedding_dimension: Any = None
    word_embedding_dimension: Any = None


class _Normalizer(_Strict, frozen=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


def read_pooling(checkpoint: Checkpoint) -> Pooling:
    checkpoint.fetch([_MODULES])  # another program may have cached the model without these files
    with refusing(checkpoint, "reading its sentence-transformers files"):
        modules = _read(checkpoint, _MODULES, list[_Module], list)
        if not modules:
            return Pooling(max_length=_max_length(checkpoint, _Settings()) if is_classifier(checkpoint) else None)
        names = " ".join(map(_name_of, modules))
        is_cross_encoder = names == "Transformer" and is_classifier(checkpoint)
        if not (is_cross_encoder or re.fullmatch("Transformer Pooling( Dense)*( Normalize)?", names)):
            listed = f"its {_MODULES} lists {names.replace(' ', ', ')}"
            raise UnsupportedError(f"{listed}; only Transformer, Pooling, Dense and Normalize run here, in that order")
        files = [posixpath.join(each.path, "config.json") for each in modules]
        checkpoint.fetch([*files, *_SETTINGS, _MODEL])
        if (body := checkpoint.folder / files[0]).is_file() and body.parent != checkpoint.folder:
            raise UnsupportedError(f"its {_MODULES} puts the model in {modules[0].path}, and not beside that file")
        settings, model = _read_settings(checkpoint), _read(checkpoint, _MODEL, _Model)
        _check_model(model, settings, is_cross_encoder)
        prompts = Prompts({name: text or "" for name, text in model.prompts.items()}, model.default_prompt_name)
        common = Pooling(
            max_length=_max_length(checkpoint, settings), lower_case=bool(settings.do_lower_case), prompts=prompts
        )
        if is_cross_encoder:
            return common._replace(activation=model.activation_fn)
        return _with_modules(common, checkpoint, modules[1:], files[1:])


def _with_modules(pooling: Pooling, checkpoint: Checkpoint, modules: list[_Module], files: list[str]) -> Pooling:
    if not (checkpoint.folder / files[0]).is_file():
        raise UnsupportedError(f"it lacks {files[0]}, which says how it pools")
    pooler, normalizes = _read(checkpoint, files[0], _Pooler), _name_of(modules[-1]) == "Normalize"
    if normalizes:
        _read(checkpoint, files[-1], _Normalizer)
    listed = zip(modules, files, strict=True)
    dense = [(each.path, _read(checkpoint, file, Dense)) for each, file in listed if _name_of(each) == "Dense"]
    mode = _mode(pooler)
    if any(pooling.prompts.texts.values()) and mode == "first" and not pooler.include_prompt:
        raise UnsupportedError("it pools the first token after its prompt, by include_prompt, and that isn't done here")
    prompts = msgspec.structs.replace(pooling.prompts, are_pooled=pooler.include_prompt)
    return pooling._replace(mode=mode, normalizes=normalizes, prompts=prompts, is_declared=True, dense=dense)


def add_lower_casing(tokenizer: Tokenizer) -> None:
    """As the first normalizer, where sentence-transformers puts it. A special token in the text keeps its case."""
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _read(checkpoint: Checkpoint, name: str, shape: type[File], container: Any = dict) -> File:
    with reraising(msgspec.ValidationError, UnsupportedError, f"its {name} has a setting that isn't followed here"):
        return msgspec.convert(checkpoint.read_json(name, container), shape)


def _name_of(module: _Module) -> str:
    """A checkpoint's own class may share a name with the library's, and do anything."""
    return module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type


def _read_settings(checkpoint: Checkpoint) -> _Settings:
    name = next((name for name in _SETTINGS if checkpoint.read_json(name, dict)), _SETTINGS[0])
    settings = _read(checkpoint, name, _Settings)
    if "message" in settings.modality_config:
        raise UnsupportedError(
            f'its {name} has "message" in modality_config, which puts each text in a chat template. To send chats '
            "yourself, remove that entry"
        )
    return settings


def _mode(pooler: _Pooler) -> Mode:
    prefix, fields = "pooling_mode_", msgspec.structs.asdict(pooler)
    flags = [key.removeprefix(prefix) for key, on in fields.items() if key.startswith(prefix) and on]
    declared = pooler.pooling_mode or flags or "mean"
    names = [declared] if isinstance(declared, str) else declared
    if len(names) != 1 or names[0] not in _MODES:
        raise UnsupportedError(f"it pools by {' and '.join(names)}; only the mean, first or last token is pooled here")
    return _MODES[names[0]]


def _check_model(model: _Model, settings: _Settings, is_cross_encoder: bool) -> None:
    outputs = {settings.module_output_name, *(each.method_output_name for each in settings.modality_config.values())}
    scores = model.model_type == "CrossEncoder" or settings.transformer_task != "feature-extraction"
    if not is_cross_encoder and (scores or outputs & {"scores", "logits"}):
        raise UnsupportedError("it is a CrossEncoder that is not one of transformers' sequence classifiers")
    if model.default_prompt_name not in (None, *model.prompts):
        raise UnsupportedError(
            f"its {_MODEL} has the default_prompt_name {model.default_prompt_name!r}, and no such prompt"
        )
    if model.truncate_dim is not None:
        raise UnsupportedError(
            f"its {_MODEL} sets truncate_dim to {model.truncate_dim}: remove that, and cut the embeddings yourself"
        )


def _max_length(checkpoint: Checkpoint, settings: _Settings) -> int | None:
    """Newer releases of sentence-transformers save it only as the tokenizer's limit."""
    given = settings.tokenizer_args or settings.processor_kwargs or _LoadingOptions()
    own = checkpoint.read_json("tokenizer_config.json", dict).get("model_max_length")
    return given.model_max_length or settings.max_seq_length or (own and int(own))
