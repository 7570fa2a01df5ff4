"""How a checkpoint's sentence-transformers files say that its states become an embedding.

Each file has a struct here. A key that it lacks, or a value that its type rules out, would change the embedding.
"""

import posixpath
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from tokenizers import Tokenizer, normalizers

from omni.checkpoint import Checkpoint
from omni.errors import reraising
from omni.models.config import UnsupportedError, refusing

Mode = Literal["mean", "first", "last"]
File = TypeVar("File")

# As the older files name them, then the newer.
_MODES: dict[str, Mode] = {"mean_tokens": "mean", "cls_token": "first", "lasttoken": "last"}
_MODES |= {"mean": "mean", "cls": "first"}
_MODULES, _MODEL = "modules.json", "config_sentence_transformers.json"
_SETTINGS = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]


class Pooling(NamedTuple):
    mode: Mode = "mean"
    normalizes: bool = True
    max_length: int | None = None  # that the model was trained to embed
    lower_case: bool = False


class _Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """A field of the type `Any` has no effect on an embedding."""


class _Module(_Strict, frozen=True):
    type: str
    path: str
    idx: Any = None
    name: Any = None
    kwargs: Any = None  # the arguments of `encode` that it may be given


class _Model(_Strict, frozen=True):
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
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
    method_output_name: Literal["last_hidden_state"]
    format: Any = None


class _Settings(_Strict, frozen=True):
    max_seq_length: int | None = None
    do_lower_case: bool | None = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[str, _Modality] = {}
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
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
            return Pooling()
        names = [_name_of(module) for module in modules]
        if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise UnsupportedError(
                f"its {_MODULES} lists {', '.join(names)}; only Transformer, Pooling and Normalize run here"
            )
        body_file, pooling_file, *normalizer_files = (posixpath.join(each.path, "config.json") for each in modules)
        checkpoint.fetch([body_file, pooling_file, *normalizer_files, *_SETTINGS, _MODEL])
        if (body := checkpoint.folder / body_file).is_file() and body.parent != checkpoint.folder:
            raise UnsupportedError(f"its {_MODULES} puts the model in {modules[0].path}, and not beside that file")
        if not (checkpoint.folder / pooling_file).is_file():
            raise UnsupportedError(f"it lacks {pooling_file}, which says how it pools")
        for file in normalizer_files:
            _read(checkpoint, file, _Normalizer)
        pooler, settings = _read(checkpoint, pooling_file, _Pooler), _read_settings(checkpoint)
        mode = _mode(pooler)
        _check_model(_read(checkpoint, _MODEL, _Model), pools_prompt=pooler.include_prompt or mode == "last")
        return Pooling(mode, bool(normalizer_files), _max_length(checkpoint, settings), bool(settings.do_lower_case))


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


def _check_model(model: _Model, *, pools_prompt: bool) -> None:
    if model.prompts.get(model.default_prompt_name or ""):
        raise UnsupportedError(f"its {_MODEL} sets default_prompt_name, and no prompt is added to a text here")
    if any(model.prompts.values()) and not pools_prompt:
        raise UnsupportedError(
            "it has prompts and sets include_prompt to false, and the whole of a text is pooled here"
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
