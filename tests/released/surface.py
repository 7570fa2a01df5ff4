"""Describes the public surface as plain data, and says how a later description breaks an earlier one."""

import dataclasses
import inspect
import pkgutil
import typing

import msgspec
import typer

EXPORTING_MODULES = ("omni", "omni.pipeline", "scheduling")
# What the docs, examples and configs import or name beyond those modules' `__all__`.
NAMED = (
    "omni.checkpoint.Checkpoint",
    "omni.cli.main",
    "omni.models.checkpoint_dtype",
    "omni.models.weights.DummyWeights",
    "omni.qwen3_omni.stages.Talker",
    "omni.qwen3_omni.stages.Vocoder",
    "omni.testing.FakeServer",
)
# The docs show how to make these. Their methods are between them and the models.
CONSTRUCTED = ("omni.kernels.cpu.CpuKernels", "omni.kernels.cuda.CudaKernels")
# Users meet these classes only as what a call returns.
RETURNING = ("omni.Client.info", "omni.Client.stats", "omni.load_states")
# Users write these structs' keys and never import them, so a struct may move: change its path here.
KEYED = {
    "server": "omni.config.ServerConfig",
    "request": "omni.transport.messages.Options",
    "stage": "omni.pipeline.config.StageConfig",
    "talker": "omni.qwen3_omni.stages._TalkerOptions",
    "vocoder": "omni.qwen3_omni.stages._VocoderOptions",
    "voice": "omni.qwen3_omni.stages.Voice",
}
_PROTOCOLS = {f"__{name}__" for name in "enter exit aenter aexit iter next aiter anext await len getitem".split()}  # noqa: SIM905
_VARIADIC = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def describe_names():
    exported = [f"{module}.{name}" for module in EXPORTING_MODULES for name in pkgutil.resolve_name(module).__all__]
    entries = {f"{module}.__all__": {"has": pkgutil.resolve_name(module).__all__} for module in EXPORTING_MODULES}
    for path in (*exported, *NAMED):
        value = pkgutil.resolve_name(path)
        if callable(value):
            entries[path] = describe_callable(value)
        if inspect.isclass(value):
            entries |= _members(path, value)
    for path in CONSTRUCTED:
        entries[path] = describe_callable(pkgutil.resolve_name(path))
    for path in RETURNING:
        entries |= _members(f"{path}()", typing.get_type_hints(pkgutil.resolve_name(path))["return"])
    return entries


def describe_keys():
    return {name: _keywords(_field_defaults(pkgutil.resolve_name(path))) for name, path in KEYED.items()}


def describe_commands():
    entries = {}
    for name, command in typer.main.get_command(pkgutil.resolve_name("omni.cli.app")).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        defaults = {f"argument {index}": each for index, each in enumerate(arguments)}
        flags = {
            flag: each for each in command.params if each not in arguments for flag in each.opts + each.secondary_opts
        }
        parameters = (defaults | flags).items()
        entries[name] = _keywords({key: inspect.Parameter.empty if p.required else p.default for key, p in parameters})
        entries[name]["has"] += [f"{flag} repeats" for flag, each in flags.items() if each.multiple]
        entries[name]["has"] += [f"{flag} takes {int(not each.is_flag)}" for flag, each in flags.items()]
    return entries


def breaks(released, today):
    """One line for each thing that a caller of `released` can no longer do. Additions break nothing."""
    for name, old in released.items():
        if (new := today.get(name)) is None:
            yield f"{name} is gone"
            continue
        yield from (f"{name} has lost {each}" for each in old.get("has", ()) if each not in new.get("has", ()))
        order, new_order = old.get("positional", []), new.get("positional", [])
        if new_order[: len(order)] != order:
            yield f"{name} took {order} by position, and now takes {new_order}"
        for key, default in old.get("defaults", {}).items():
            if (new_default := new.get("defaults", {}).get(key)) != default:
                yield f"{name}: the default of {key} was {default}, and is {new_default}"
        yield from (f"{name} now requires {key}" for key in new.get("required", ()) if key not in old["required"])


def _members(path, kind):
    fields = _field_defaults(kind)
    annotated = {name for base in kind.__mro__ for name in vars(base).get("__annotations__", ())}
    entries = {}
    for name in sorted({*dir(kind), *annotated}):
        if name.startswith("_") and name not in _PROTOCOLS:
            continue
        value = getattr(kind, name, None)
        if hasattr(Exception, name):
            continue
        if inspect.isfunction(value) or inspect.ismethod(value):
            entries[f"{path}.{name}"] = describe_callable(value)
        elif isinstance(value, bool | str) and name not in fields:
            entries[f"{path}.{name}"] = {"defaults": {"value": repr(value)}, "required": []}
        else:
            entries[f"{path}.{name}"] = {"required": []}
    return entries


def describe_callable(value):
    listed = _parameters(value)
    named = [each for each in listed if each.kind not in _VARIADIC and each.name != "self"]
    made = _field_defaults(value)  # a signature shows only that a default comes from a factory
    entry = _keywords({each.name: made.get(each.name, each.default) for each in named})
    entry["positional"] = [each.name for each in named if each.kind != each.KEYWORD_ONLY]
    entry["has"] += [_VARIADIC[each.kind] for each in listed if each.kind in _VARIADIC]
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:]]
        exported = {*pkgutil.resolve_name("omni").__all__, "Stage", "Exception", "ValueError"}
        entry["has"] += [f"base {name}" for name in bases if name in exported]
    else:
        entry["has"].append("await" if inspect.iscoroutinefunction(value) else "plain call")
    return entry


def _parameters(value):
    if isinstance(value, msgspec.StructMeta):  # its signature evaluates annotations, some of which name no import
        kinds = {True: inspect.Parameter.POSITIONAL_OR_KEYWORD, False: inspect.Parameter.KEYWORD_ONLY}
        return [inspect.Parameter(name, kinds[name in value.__match_args__]) for name in value.__struct_fields__]
    if inspect.isclass(value) and issubclass(value, Exception) and not inspect.isfunction(value.__init__):
        return []
    return inspect.signature(value).parameters.values()


def _keywords(defaults):
    required = [name for name, value in defaults.items() if value is inspect.Parameter.empty]
    written = {name: _written(value) for name, value in defaults.items() if name not in required}
    return {"has": list(defaults), "required": required, "defaults": written}


def _written(value):
    """As text, in which 30 and 30.0 are the same, and so are `()` and `[]`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, msgspec.Struct):
        return "a struct"  # its own keys are described apart, and may grow
    return repr(list(value) if isinstance(value, tuple) else value)


def _field_defaults(kind):
    required = inspect.Parameter.empty
    if isinstance(kind, msgspec.StructMeta):
        given = zip(reversed(kind.__struct_fields__), reversed(kind.__struct_defaults__), strict=False)
        values = {name: value.factory() if hasattr(value, "factory") else value for name, value in given}
        values = {name: value for name, value in values.items() if value is not msgspec.NODEFAULT}
        return {name: values.get(name, required) for name in kind.__struct_fields__}
    if dataclasses.is_dataclass(kind):
        fields, absent = dataclasses.fields(kind), dataclasses.MISSING
        values = {f.name: f.default if f.default_factory is absent else f.default_factory() for f in fields}
        return {name: required if value is absent else value for name, value in values.items()}
    return {}
