"""A command's flags and help, which argparse makes from its function's signature and docstring.

| parameter | on the command line |
| --- | --- |
| before the `*` | a positional word, or several if it is a list |
| `*settings` | every word that is not the command's own: the settings of `lightning fit` |
| `bool` | a bare flag |
| `list[...]` | a flag that takes several words, and may be repeated |
| `dict[...]` | a flag that takes a JSON object |
| `command_line` | not a flag: all the words as they were typed |
"""

import inspect
import json
import re
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

import docstring_parser

from lilm_lightning.config.yaml_file import local_path, suggestion
from lilm_lightning.errors import UserError

# The help of the flags that several commands share. A docstring explains only its own.
_SHARED_HELP = {
    "ckpt_path": "A checkpoint, a run, an export, an MLflow id, `last`, or a Hugging Face model.",
    "average": "Use the mean of this many checkpoints, up to the one named.",
    "name": "With `last`, the name whose newest run is meant. By default, any name.",
    "mixer": "A mixer's or feed-forward network's class to import, for someone else's checkpoint.",
    "device": "Such as cpu or cuda:1. By default CUDA, if it is there.",
    "temperature": "Lower values favour the likelier tokens, and 0 is greedy.",
    "top_k": "Draw from this many of the likeliest tokens. 0 keeps all.",
    "top_p": "Draw from the likeliest tokens that together reach this probability.",
    "seed": "Makes the text repeatable.",
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n`{self.prog} --help` lists the flags.")


def call(name: str, command: Callable[..., int | None], words: list[str]) -> int:
    """Run `command` with what `words` say, and return its exit status."""
    parameters = dict(inspect.signature(command).parameters)
    extra = {"command_line": words} if parameters.pop("command_line", None) else {}
    takes_settings = parameters.pop("settings", None) is not None
    if takes_settings and not parameters:  # The settings are its flags.
        from lilm_lightning.cli.help_text import shows_help

        may_ask_for_help = any(word == "-h" or "help" in word for word in words)
        if may_ask_for_help and shows_help(name, command.__doc__, words):
            return 0
        return command(*words) or 0

    docstring = docstring_parser.parse(inspect.getdoc(command) or "")
    helps = _SHARED_HELP | {entry.arg_name: entry.description or "" for entry in docstring.params}
    parser = _Parser(f"lightning {name}", description=docstring.description, allow_abbrev=False)
    for key, parameter in parameters.items():
        _add_argument(parser, parameter, helps[key])
    subjects = [key for key, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if takes_settings and subjects:
        parser.usage = f"%(prog)s {subjects[0].upper()} [options] [--SETTING VALUE ...]"
        # Later on, it could not be told from a setting's value.
        if words and words[0].startswith("-") and not {"-h", "--help"} & set(words):
            parser.error(f"Give {subjects[0].upper()} first, before {words[0].partition('=')[0]}.")
    elif takes_settings:
        required = [k for k, p in parameters.items() if p.default is p.empty and k != "config"]
        own = "".join(f" --{key} {key.upper()}" for key in required)
        parser.usage = f"%(prog)s --config FILE{own} [options] [--SETTING VALUE ...]"
        words = [part for word in words for part in _split_spaced(word)]

    values, others = parser.parse_known_intermixed_args(words)
    if others and not takes_settings:
        hint = suggestion(others[0].partition("=")[0], (f"--{key}" for key in parameters))
        parser.error(f"`lightning {name}` does not take {others[0]}. {hint}")
    if takes_settings and not (others or subjects or "config" in parameters):
        parser.error(f"There is no experiment to {name}. Give one with --config FILE.")
    if takes_settings:
        others = [*(vars(values).pop(key) for key in subjects), *others]
    return command(*others, **vars(values), **extra) or 0


def _add_argument(parser: ArgumentParser, parameter: inspect.Parameter, text: str) -> None:
    kind, is_required = parameter.annotation, parameter.default is parameter.empty
    options: dict[str, Any] = {} if is_required else {"default": parameter.default}
    names = [parameter.name]
    if parameter.kind is parameter.KEYWORD_ONLY:
        names = ["--config", "-c"] if parameter.name == "config" else [f"--{parameter.name}"]
        options["required"] = is_required
    if get_origin(kind) in (Union, UnionType):
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    if get_origin(kind) is list:
        (kind,) = get_args(kind)
        options |= {"action": "extend", "nargs": "+" if is_required else "*"}
    if kind is bool:
        options["action"] = "store_true"
    elif get_origin(kind) is dict:
        options["type"] = json_object
    elif get_origin(kind) is Literal:
        options["choices"] = get_args(kind)
    else:
        options["type"] = (lambda word: local_path(names[0], word)) if kind is Path else kind
    if kind is not bool and options.get("default") not in (None, ""):
        text += f" Default: {parameter.default}."
    parser.add_argument(*names, help=text.replace("%", "%%"), **options)


def json_object(word: str) -> dict[str, Any]:
    """Parse a flag's value. argparse puts this function's name in its error."""
    return {**json.loads(word)}


def _split_spaced(word: str) -> tuple[str, ...]:
    """Split `--key=a b` in two. argparse would take it for a value of the flag before it."""
    spaced = re.fullmatch(r"(--\w[\w.+-]*)=(.* .*)", word, re.DOTALL)
    return spaced.groups() if spaced else (word,)
