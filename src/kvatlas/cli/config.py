"""The `--config FILE` option, which reads a command's other options from a TOML file."""

import difflib
import json
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from kvatlas.web.text import read_text

_SHARED_OPTIONS = ("token", "insecure-no-token", "worker-key", "ca-file")
"""These options may stand at the top of the file, even for a command that does not have them."""


def _load_defaults(context: typer.Context, path: Path | None) -> None:
    """Make the file's values the command's defaults, which flags and variables then override."""
    if path is None:
        return
    options = _options_by_flag(context.command)
    try:
        values = _values_for_command(context, tomllib.loads(read_text(path)))
        context.default_map = {
            options[flag].name: _as_command_line(flag, options[flag], value)
            for flag, value in values.items()
        }
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"{path}: {error}") from None


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        is_eager=True,
        callback=_load_defaults,
        envvar="KVATLAS_CONFIG",
        help="A TOML file of options. Flags, and variables named KVATLAS_COMMAND_OPTION, "
        "override it.",
    ),
]


def _values_for_command(context: typer.Context, document: dict[str, Any]) -> dict[str, Any]:
    """Return the file's values for the running command, by flag.

    The command's own table overrides the keys at the top. Other commands' tables are ignored.
    """
    flags = _options_by_flag(context.command)
    commands = getattr(context.find_root().command, "commands", {})
    table_names = [name for name, command in commands.items() if _options_by_flag(command)]
    an_option = f"an option of {context.info_name}"

    top_level = {}
    own_table = {}
    for key, value in _with_flag_spelling(document).items():
        if key in flags:
            top_level[key] = value
        elif isinstance(value, dict):
            _require_known(key, table_names, "a command with options")
            if key == context.info_name:
                own_table = _with_flag_spelling(value)
                for flag in own_table:
                    _require_known(flag, flags, an_option)
        elif key not in _SHARED_OPTIONS:
            _require_known(key, flags, an_option)
    return top_level | own_table


def _options_by_flag(command: Any) -> dict[str, Any]:
    """Return a command's options by their long flags, without the leading dashes."""
    return {
        flag.removeprefix("--"): option
        for option in command.params
        for flag in option.opts
        if flag.startswith("--") and flag != "--config"
    }


def _with_flag_spelling(table: dict[str, Any]) -> dict[str, Any]:
    """Return a table with its keys in lower case, and with dashes for underscores."""
    respelled = {}
    for key, value in table.items():
        flag = key.lower().replace("_", "-")
        if flag in respelled:
            raise ValueError(f"{flag} is given twice")
        respelled[flag] = value
    return respelled


def _require_known(key: str, known: Collection[str], description: str) -> None:
    if key in known:
        return
    message = f"{key!r} is not {description}"
    similar = difflib.get_close_matches(key, known, n=1)
    if similar:
        message += f"; did you mean {similar[0]}?"
    raise ValueError(message)


def _as_command_line(flag: str, option: Any, value: Any) -> str | list[str]:
    """Return a TOML value as it would be typed, so that it passes the same checks as a flag."""
    if isinstance(value, bool) and not option.is_flag:
        raise ValueError(f"{flag} takes a value, not true or false; to do without, leave it out")
    if isinstance(value, dict) and flag.endswith("-config"):
        return json.dumps(value, default=str)

    items = value if isinstance(value, list) else [value]
    are_scalars = all(isinstance(item, str | int | float) for item in items)
    if option.multiple:
        if not are_scalars or any(isinstance(item, bool) for item in items):
            raise ValueError(f"{flag} must be text or a number, or a list of those")
        return [str(item) for item in items]

    if not are_scalars:
        raise ValueError(f"{flag} must be text or a number")
    metavar = option.metavar or ""
    takes_commas = metavar == "LIST" or metavar.endswith(",...")
    if isinstance(value, list) and not takes_commas:
        raise ValueError(f"{flag} takes one value, not a list")
    return ",".join(map(str, items))
