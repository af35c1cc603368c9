"""Describe the command line: each command's flags, defaults and environment variables."""

import enum
import os
import re
from unittest import mock

import typer

from kvatlas.cli import app


def describe_commands():
    """Return a list of facts for each command."""
    return {context.command_path: [*_facts(context)] for context in _contexts(_root_context())}


def parse_configuration(command, path):
    """Return the value that each flag of a command has under `--config`, without running it."""
    root = _root_context()
    arguments = ["--config", str(path)]
    subcommand = root.command.commands[command]
    arguments += ["x" for parameter in subcommand.params if _is_argument(parameter)]
    with mock.patch.dict(os.environ, clear=True):
        context = subcommand.make_context(command, arguments, parent=root)
    return {
        flag: _plain(context.params[parameter.name])
        for parameter in subcommand.params
        if context.get_parameter_source(parameter.name).name == "DEFAULT_MAP"
        for flag in parameter.opts
    }


def _root_context():
    root = typer.main.get_command(app)
    return root.context_class(root, info_name="kvatlas", **root.context_settings)


def _contexts(context):
    yield context
    for name, command in getattr(context.command, "commands", {}).items():
        yield from _contexts(command.context_class(command, parent=context, info_name=name))


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def _facts(context):
    parameters = context.command.get_params(context)
    arguments = [parameter.metavar for parameter in parameters if _is_argument(parameter)]
    options = [parameter for parameter in parameters if not _is_argument(parameter)]
    required = sorted(option.opts[0] for option in options if option.required)
    yield f"requires: {' '.join(arguments + required) or 'nothing'}"
    for option in options:
        for flag in sorted([*option.opts, *option.secondary_opts]):
            yield f"{flag}: {_kind(option)}, default {_plain(option.default)!r}"
        if "--help" in option.opts:
            continue
        flag = option.opts[0]
        for choice in _choices(context, option):
            yield f"{flag}: accepts {choice}"
        for variable in _variables(context, option):
            yield f"{flag}: read from {variable}"


def _kind(option):
    if option.is_flag:
        return "switch"
    return "repeatable value" if option.multiple else "value"


def _choices(context, option):
    """Return the values that the help lists for an option, as in `<refuse|allow>`."""
    usage, _ = option.get_help_record(context) or ("", "")
    listed = re.search(r"\w+(\|\w+)+", usage)
    return listed[0].split("|") if listed else []


def _variables(context, option):
    """Yield those of the documented variable names that do set the option."""
    name = option.opts[0].lstrip("-").replace("-", "_").upper()
    prefix = context.command_path.replace(" ", "_").upper()
    for variable in sorted({f"{prefix}_{name}", option.envvar} - {None}):
        with mock.patch.dict(os.environ, {variable: "1"}, clear=True):
            is_read = option.resolve_envvar_value(context) == "1"
        if is_read:
            yield variable


def _plain(value):
    """Return an option's value in JSON's types."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, os.PathLike) else value
