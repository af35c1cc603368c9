"""`--config FILE`: any command's options, from TOML."""

import difflib
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kvatlas.web.text import read_text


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
    """Keys at the top are for every command that has them; a command's table overrides them."""
    commands = getattr(context.find_root().command, "commands", {})
    ours, anyones = (
        _by_flag(context.command),
        {flag for one in commands.values() for flag in _by_flag(one)},
    )
    shared, own = dict[str, Any](), dict[str, Any]()
    for key, value in _spelled(file).items():
        if not isinstance(value, dict) or (key in anyones and key not in commands):
            shared[_known(key, anyones, "an option")] = value
        elif _known(key, set(commands), "a command") == context.info_name:
            own = {
                _known(k, set(ours), f"an option of {key}"): v for k, v in _spelled(value).items()
            }
    for key, value in (shared | own).items():
        if key in ours:
            yield ours[key].name, _as_typed(key, value, several=ours[key].multiple)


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


def _as_typed(key: str, value: Any, *, several: bool) -> str | list[str]:
    """As it would stand on the command line, so that it meets the same checks."""
    if isinstance(value, dict) and key.endswith("-config"):
        return json.dumps(value, default=str)
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(one, str | int | float) for one in values):
        raise ValueError(
            f"{key} must be text, a number, true or false" + ", or a list of those" * several
        )
    if isinstance(value, list) and not several and key not in ("peers", "workers"):
        raise ValueError(f"{key} takes one value, not a list")
    return [*map(str, values)] if several else ",".join(map(str, values))
