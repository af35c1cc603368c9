"""Describe the public Python names, and compare a signature with its released form."""

import ast
import enum
import importlib
import inspect
import operator
import typing

_EXPORTS = {
    "kvatlas": "Adapter Index LocalIndexer Match Media Prompt Scope cache_salt_extra_hash",
    "kv_local_indexer": "LocalIndexer cache_salt_extra_hash",
    "kvatlas.index": "Counts Hit Index LocalIndexer Match Status View cache_salt_extra_hash",
    "kvatlas.cache": "NO_PAGE Copy FullAttention Group Lease LeaseError PrefixCache "
    "RecurrentState Save SlidingWindow Step Tier TrtllmEvents Usage",
    "kvatlas.keys": "SaltScheme block_hashes sequence_hashes vllm.block_hashes "
    "sglang.event_hashes sglang.storage_hashes trtllm.v1_hashes trtllm.v2_hashes trtllm.salt_id "
    "llmd.block_keys",
    "kvatlas.events.model": "Stored Removed Cleared",
}
_PROTOCOLS = {"__bytes__", "__enter__", "__exit__", "__iter__", "__len__"}
# The docstrings of the first two say that they are not stable. Only the cache makes a lease.
_UNSTABLE = {"kvatlas.Index.worker", "kvatlas.Index.add_worker(sources)", "kvatlas.cache.Lease()"}


def describe_library():
    """Return a line of text for each public name, by its dotted path."""
    described = {}
    first_paths = {}
    for module, names in _EXPORTS.items():
        for name in names.split():
            path = f"{module}.{name}"
            try:
                value = operator.attrgetter(name)(importlib.import_module(module))
            except (ImportError, AttributeError):
                continue  # The comparison reports the name as missing.
            first_path = first_paths.setdefault(id(value), path)
            if first_path == path:
                described.update(_describe(path, value))
            else:
                described[path] = f"the same as {first_path}"
    return {path: text for path, text in described.items() if path not in _UNSTABLE}


def _describe(path, value):
    if typing.get_args(value):
        yield path, " | ".join(member.__name__ for member in typing.get_args(value))
    elif isinstance(value, enum.EnumType):
        yield path, f"enum of {'int' if issubclass(value, int) else 'str'}"
        for member in value:
            yield f"{path}.{member.name}", repr(member.value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        builtin = next(base for base in value.__mro__ if base.__module__ == "builtins")
        yield path, f"a kind of {builtin.__name__}"
    elif inspect.isclass(value):
        yield from _describe_class(path, value)
    elif callable(value):
        yield path, _signature(path, value)
    else:
        yield path, repr(value)


def _describe_class(path, cls):
    kind = "tuple" if issubclass(cls, tuple) else "class"
    yield path, f"frozen {kind}" if _is_frozen(cls) else kind
    yield f"{path}()", _signature(path, cls)
    for name in sorted({*dir(cls), *getattr(cls, "__dataclass_fields__", ())}):
        is_public = not name.startswith("_") or name in _PROTOCOLS
        is_inherited_from_tuple = issubclass(cls, tuple) and hasattr(tuple, name)
        if not is_public or is_inherited_from_tuple:
            continue
        member = getattr(cls, name, None)
        if name in _PROTOCOLS:
            yield f"{path}.{name}", "special method"
        elif inspect.isroutine(member):
            yield f"{path}.{name}", _signature(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}", "attribute"


def _is_frozen(cls):
    options = getattr(cls, "__dataclass_params__", None) or getattr(cls, "__struct_config__", None)
    return options is not None and options.frozen


def _signature(path, function):
    """Return the signature without `self` and annotations, whose names are free to change."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_literal(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and f"{path}({parameter.name})" not in _UNSTABLE
    ]
    return str(inspect.Signature(parameters))


def _literal(default):
    if default is inspect.Parameter.empty:
        return default
    if isinstance(default, enum.Enum):
        return default.value
    try:
        return ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return "<computed>"


def is_compatible(released, current):
    """Tell whether code that was written for the released description works with the current one.

    A signature may gain optional parameters, after the positional ones that it had.
    """
    if not (released.startswith("(") and current.startswith("(")):
        return released == current
    old = _parse(released).parameters
    new = _parse(current).parameters
    kept = [parameter for name, parameter in new.items() if name in old]
    added = [parameter for name, parameter in new.items() if name not in old]
    positional = [name for name, one in old.items() if one.kind < one.VAR_POSITIONAL]
    return (
        kept == list(old.values())
        and list(new)[: len(positional)] == positional
        and all(parameter.default is not parameter.empty for parameter in added)
    )


def _parse(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None"))
