"""A command's flags and help, made from the signature and the docstring of its function.

| parameter | on the command line |
| --- | --- |
| before the `*` | a positional word, or several if it is a list |
| `*settings` | every word that is not the command's own: the settings of `lightning fit` |
| `bool` | a bare flag |
| `list[...]` | a flag that takes several words, and may be repeated |
| `str`, `Path` | the word as it was typed, never read as YAML |
| `command_line` | not a flag: all the words as they were typed |
"""

import inspect
from argparse import Action, ArgumentError
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import docstring_parser
from jsonargparse import ArgumentParser, DefaultHelpFormatter

from lilm_lightning.config import parse_errors
from lilm_lightning.config.yaml_file import local_path, suggestion
from lilm_lightning.errors import UserError

Command = Callable[..., int | None]


def call(name: str, command: Command, words: list[str]) -> int:
    """Run `command` with what `words` say, and return its exit status."""
    parameters = dict(inspect.signature(command).parameters)
    extra = {"command_line": words} if parameters.pop("command_line", None) else {}
    takes_settings = parameters.pop("settings", None) is not None
    if takes_settings and not parameters:  # The settings are its flags, and it has their help.
        return command(*words) or 0
    parser, flags = _parser(name, command, parameters, takes_settings)
    own, others = _sort(words, flags)
    if not takes_settings:
        own += _positional(name, others, flags)
    try:
        values = vars(parser.parse_args(own))
    except ArgumentError as error:
        raise parse_errors.explain_flag(str(error), name) from error
    # argparse drops a value that is just two dashes.
    values |= {key: "--" for key in values if f"--{key}=--" in own and values[key] == []}
    leading = [values.pop(key) for key, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    return command(*leading, *(others if takes_settings else []), **values, **extra) or 0


class _Help(DefaultHelpFormatter):
    def _get_help_string(self, action: Action) -> str:
        has_default = action.nargs != 0 and action.default not in (None, "")
        return f"{action.help} Default: %(default)s." if has_default else str(action.help)


def _parser(
    name: str, command: Command, parameters: dict[str, inspect.Parameter], takes_settings: bool
) -> tuple[ArgumentParser, dict[str, dict[str, Any]]]:
    docstring = docstring_parser.parse(inspect.getdoc(command) or "")
    helps = {entry.arg_name: entry.description or "" for entry in docstring.params}
    parser = ArgumentParser(
        prog=f"lightning {name}",
        usage="%(prog)s --config FILE [options] [--SETTING VALUE ...]" if takes_settings else None,
        description=docstring.description,
        exit_on_error=False,
        formatter_class=_Help,
    )
    flags: dict[str, dict[str, Any]] = {"-h": {"nargs": 0}, "--help": {"nargs": 0}}
    for key, parameter in parameters.items():
        is_flag = parameter.kind is parameter.KEYWORD_ONLY
        options = _options(f"--{key}" if is_flag else key, parameter)
        names = ["-c", "--config"] if key == "config" else [f"--{key}"]
        parser.add_argument(*(names if is_flag else [key]), help=helps[key], **options)
        flags |= dict.fromkeys(names if is_flag else [], options)
    return parser, flags


def _options(flag: str, parameter: inspect.Parameter) -> dict[str, Any]:
    """Turn a parameter into the options of `add_argument`."""
    kind, is_required = parameter.annotation, parameter.default is parameter.empty
    options: dict[str, Any] = {} if is_required else {"default": parameter.default}
    if get_origin(kind) in (Union, UnionType):
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is list:
        (kind,) = get_args(kind)
        options |= {"action": "extend", "nargs": "+" if is_required else "*"}
    if is_required and parameter.kind is parameter.KEYWORD_ONLY:
        options["required"] = True
    if kind is Path:
        options["type"] = lambda word: local_path(flag, str(word))
    elif get_origin(kind) is Literal:
        options["choices"] = get_args(kind)
    elif kind is not str:  # Given a type, jsonargparse would read the word as YAML.
        options["type"] = kind
    return options


def _sort(words: list[str], flags: dict[str, dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Sort the words into the command's own flags with their values, and the others."""
    own: list[str] = []
    others: list[str] = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        flag, has_value, _ = word.partition("=")
        options = flags.get(flag)
        if options is None:
            others.append(word)
        elif has_value or options.get("nargs") == 0 or options.get("action") == "store_true":
            own.append(word)
        elif "nargs" in options:
            own.append(word)
            while rest and not rest[0].startswith("-"):
                own.append(rest.pop(0))
        elif rest and rest[0] not in flags:
            own.append(f"{flag}={rest.pop(0)}")  # So that a value may begin with a dash.
        else:
            raise UserError(f"{flag} needs a value.")
    return own, others


def _positional(name: str, words: list[str], flags: dict[str, Any]) -> list[str]:
    """Give the words that are left, unless one is a flag that the command does not have."""
    for word in words[: words.index("--")] if "--" in words else words:
        if word.startswith("--"):
            flag = word.partition("=")[0]
            hint = suggestion(flag, flags) or f"`lightning {name} --help` lists the flags."
            raise UserError(f"`lightning {name}` has no flag {flag}.\n{hint}")
    return words
