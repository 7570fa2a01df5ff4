"""A pipeline's config, checked before any stage is built, and the classes that its stages' `type`s name."""

import difflib
import graphlib
import importlib
import importlib.machinery
import inspect
import sys
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

import msgspec

from omni.config import HTTP_SETTINGS, RESTRICTED_OPTIONS, ServerConfig
from omni.errors import LaunchError, reraising
from omni.pipeline.stage import Stage
from omni.runtime.scopes import setting

# Every other setting is about one model, and belongs to that model's stage.
_PIPELINE_SETTINGS = (
    *HTTP_SETTINGS,
    *("served_model_name", "zmq", "zmq_keys", "api_key", "api_keys", "insecure", "lease_s", "drain_s"),
    *("stream_window_mb", "max_buffered_mb", "max_message_mb", "max_waiting_requests"),
    *("access_log", "otlp_traces_endpoint"),
)
_MAX_NAME_CHARS = 100  # of a misspelt name, which may be a request's: comparing is slow
_UNDER_MAIN = 'move the code that starts the pipeline under `if __name__ == "__main__":`'
_OWN_MODULE = "move the class to the top level of a module, such as my_stages.py, and name it as my_stages.{}"

_importing: ContextVar[str | None] = ContextVar("importing", default=None)


class StageConfig(msgspec.Struct, kw_only=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    type: str
    after: list[str] = []
    options: dict[str, Any] = {}
    env: dict[str, str | int] = {}
    allow: list[str] = []

    @property
    def loaded_names(self) -> list[str]:
        """The adapter, program and autoencoders that its options make every request use."""
        steers = self.options.get("steer")
        parts = self.options.get("capture"), *(steers if isinstance(steers, list) else [steers])
        features = (each.get("features") for each in parts if isinstance(each, dict))
        return [
            each for each in (self.options.get("lora"), self.options.get("program"), *features) if isinstance(each, str)
        ]


def check_pipeline(settings: Mapping[str, Any]) -> None:
    """`settings` holds a config file's keys, `stages` among them."""
    top_level = {key: value for key, value in settings.items() if key != "stages"}
    ServerConfig.from_options(dict.fromkeys(top_level.keys() - set(ServerConfig.__struct_fields__)))
    if ignored := [key for key in top_level if key not in _PIPELINE_SETTINGS]:
        raise LaunchError(f"{ignored[0]} is a setting of one model: in a pipeline, put it in that stage's `options`")
    read_stages(settings.get("stages"))


def pipeline_config(settings: Mapping[str, Any], config_file: Path | None) -> ServerConfig:
    """Checks a whole pipeline, and returns the settings of its own server."""
    # A stage's `type` may name a module next to the config file, or in the working directory.
    folders = [Path.cwd()] if config_file is None else [config_file.absolute().parent, Path.cwd()]
    sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)
    check_pipeline(settings)
    return ServerConfig.from_options({key: value for key, value in settings.items() if key != "stages"})


def read_stages(entries: Any) -> list[StageConfig]:
    """Each stage comes after those that it reads."""
    if not isinstance(entries, list) or not entries:
        raise LaunchError("a pipeline needs `stages`: a list of one or more entries, each with a `name` and a `type`")
    stages: dict[str, StageConfig] = {}
    for number, entry in enumerate(entries, 1):
        stage = _read_stage(number, entry, above=list(stages)[-1:])
        if stages.setdefault(stage.name, stage) is not stage:
            raise LaunchError(f"two stages are named {stage.name!r}: give each its own name")
    for stage in stages.values():
        for name in stage.after:
            if name not in stages:
                raise LaunchError(f"stage {stage.name!r} comes after {name!r}, which is no stage: {hint(name, stages)}")
    try:
        order = list(graphlib.TopologicalSorter({name: each.after for name, each in stages.items()}).static_order())
    except graphlib.CycleError as error:
        raise LaunchError(f"the stages form a cycle, {' -> '.join(error.args[1])}: change one's `after`") from None
    for stage in stages.values():
        with reraising((TypeError, ValueError, LaunchError), LaunchError, f"stage {stage.name!r}"):
            import_stage(stage.type).check(stage.options)
            _check_allow(stage)
    return [stages[name] for name in order]


def hint(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name[:_MAX_NAME_CHARS], known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def _check_allow(stage: StageConfig) -> None:
    if stage.allow and not import_stage(stage.type).required:
        raise LaunchError(f"`allow` belongs to a stage whose class sets `required`, and {stage.type} doesn't")
    for name in stage.allow:
        if name not in RESTRICTED_OPTIONS:
            raise LaunchError(f"`allow` has the unknown option {name!r}: {hint(name, RESTRICTED_OPTIONS)}")


def _read_stage(number: int, entry: Any, above: list[str]) -> StageConfig:
    if not isinstance(entry, dict):
        raise LaunchError(f"stage {number} is {entry!r}: it must have a `name` and a `type`")
    label, keys = f"stage {entry.get('name', number)!r}", StageConfig.__struct_fields__
    for key in entry:
        if key not in keys:
            raise LaunchError(f"{label} has the unknown key {key!r}: {hint(str(key), keys)}")
    with reraising(msgspec.ValidationError, LaunchError, label):
        return msgspec.convert({"after": above} | entry, StageConfig)


def type_name(kind: Any) -> Any:
    """`module.Class` for a class, or for a name in `__main__`, which is another module in every other process."""
    if isinstance(kind, type):
        if kind.__qualname__ != kind.__name__:
            where = f"stage class {kind.__qualname__} is defined inside a function or a class"
            raise LaunchError(f"{where}, where no other process can import it: {_OWN_MODULE.format(kind.__name__)}")
        kind = f"{kind.__module__}.{kind.__name__}"
    if isinstance(kind, str) and kind.startswith("__main__."):
        class_name = kind.removeprefix("__main__.")
        return f"{_main_module_name(class_name)}.{class_name}"
    return kind


def import_stage(path: str) -> type[Stage]:
    """Each of a pipeline's processes imports a stage's class by this name."""
    module_name, _, class_name = path.rpartition(".")
    if module_name in ("", "__main__"):
        raise LaunchError(f"type {path!r} must name a module and a class in it, such as omni.pipeline.Generate")
    try:
        with setting(_importing, module_name):
            module = importlib.import_module(module_name)
    except SystemExit:  # a script that read this process's arguments as its own
        raise LaunchError(f"type {path!r} can't be imported, since its module exits: {_UNDER_MAIN}") from None
    except Exception as error:
        raise LaunchError(f"type {path!r} can't be imported: {type(error).__name__}: {error}") from None
    if (found := getattr(module, class_name, None)) is None:
        raise LaunchError(
            f"type {path!r} can't be imported: {module_name} has no {class_name!r}. "
            'Define the class at the top level, outside `if __name__ == "__main__":`'
        )
    if not (isinstance(found, type) and issubclass(found, Stage)):
        raise LaunchError(f"type {path!r} is not a subclass of omni.pipeline.Stage")
    if not inspect.isasyncgenfunction(inspect.unwrap(found.process)):
        raise LaunchError(f"type {path!r} needs an `async def process(self, request, chunks)` that yields chunks")
    return found


def check_not_importing() -> None:
    """A pipeline that starts while its stage is imported would import that stage again, without end."""
    if module_name := _importing.get():
        raise LaunchError(f"importing {module_name} starts a pipeline: {_UNDER_MAIN}")


def _main_module_name(class_name: str) -> str:
    main = sys.modules["__main__"]
    if main.__spec__ is not None:  # python -m
        return main.__spec__.name
    script = Path(getattr(main, "__file__", ""))
    found = importlib.machinery.PathFinder.find_spec(script.stem)
    if "." in script.stem or not (found and found.origin and Path(found.origin).resolve() == script.resolve()):
        where = f"stage class {class_name} is defined in a notebook, or in a script that no other process can import"
        raise LaunchError(f"{where}: {_OWN_MODULE.format(class_name)}")
    return script.stem
