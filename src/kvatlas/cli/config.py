"""`--config FILE`: any command's options, from TOML."""

import difflib
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kvatlas.web.text import read_text

_COMMON = ("token", "insecure-no-token", "worker-key", "ca-file")
"""These may stand at the top, also for a command that has no use for them."""


def _load(context: typer.Context, path: Path | None) -> None:
    if path is not None:
        try:
            context.default_map = dict(_options(context, tomllib.loads(read_text(path))))
        except (ValueError, RecursionError) as error:
            raise typer.BadParameter(f"{path}: {error}") from None


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        is_eager=True,
        callback=_load,
        envvar="KVATLAS_CONFIG",
        help="Options in TOML. Variables KVATLAS_COMMAND_OPTION, and flags, override them.",
    ),
]


def _options(context: typer.Context, file: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A command's table overrides the keys at the top. Other commands' tables are passed over."""
    commands = getattr(context.find_root().command, "commands", {})
    ours, kind = _by_flag(context.command), f"an option of {context.info_name}"
    tables = {name for name, command in commands.items() if _by_flag(command)}
    top, own = dict[str, Any](), dict[str, Any]()
    for key, value in _spelled(file).items():
        if not isinstance(value, dict) or key in ours:
            if key in ours or key not in _COMMON:
                top[_known(key, set(ours), kind)] = value
        elif _known(key, tables, "a command with options") == context.info_name:
            own = {_known(k, set(ours), kind): v for k, v in _spelled(value).items()}
    for key, value in (top | own).items():
        if isinstance(value, bool) and not ours[key].is_flag:
            raise ValueError(f"{key} takes a value, not true or false; to do without, leave it out")
        commas = (metavar := ours[key].metavar or "") == "LIST" or metavar.endswith(",...")
        yield ours[key].name, _as_typed(key, value, several=ours[key].multiple, commas=commas)


def _by_flag(command: Any) -> dict[str, Any]:
    flags = ((flag, one) for one in command.params for flag in one.opts if flag.startswith("--"))
    return {flag[2:]: one for flag, one in flags if flag != "--config"}


def _spelled(table: dict[str, Any]) -> dict[str, Any]:
    spelled: dict[str, Any] = {}
    for key, value in table.items():
        if (flag := key.lower().replace("_", "-")) in spelled:
            raise ValueError(f"{flag} is given twice")
        spelled[flag] = value
    return spelled


def _known(key: str, names: set[str], kind: str) -> str:
    if key not in names:
        hint = "".join(f"; did you mean {one}?" for one in difflib.get_close_matches(key, names, 1))
        raise ValueError(f"{key!r} is not {kind}{hint}")
    return key


def _as_typed(key: str, value: Any, *, several: bool, commas: bool) -> str | list[str]:
    """As it would stand on the command line, so that it meets the same checks."""
    if isinstance(value, dict) and key.endswith("-config"):
        return json.dumps(value, default=str)
    values = value if isinstance(value, list) else [value]
    if not all(
        isinstance(one, str | int | float) and not (several and isinstance(one, bool))
        for one in values
    ):
        raise ValueError(f"{key} must be text or a number" + ", or a list of those" * several)
    if isinstance(value, list) and not several and not commas:
        raise ValueError(f"{key} takes one value, not a list")
    return [*map(str, values)] if several else ",".join(map(str, values))
