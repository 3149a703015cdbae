"""Reading a command's words as layers of settings: the config files, and then the flags.

So flags win over files wherever they stand. A flag's value is YAML, unless its key takes text.
"""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import yaml

from lilm_lightning.config.layers import (
    SOURCE_KEYS,
    TRAINER_CLASS_KEYS,
    Layer,
    given_keys,
    merge,
    names_a_source,
    no_such_setting,
)
from lilm_lightning.config.settings import FIELDS, is_under, outside_stage
from lilm_lightning.config.yaml_file import load_yaml, read_yaml
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact


class CommandLine:
    """A command's words, sorted. Each file is read once, as it may be a pipe or be edited later."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.files: list[Path] = []
        #: The class paths that --mixer allows someone else's checkpoint to import.
        self.mixers: set[str] = set()
        self.print_config = False
        self._typed = list(_split_into_flags(arguments))
        settings = []
        for key, text, _ in self._typed:
            if key == "config":
                self.files.append(Path(text))
            elif key == "mixer":
                self.mixers.add(text)
            elif key == "print_config":
                self.print_config = True
            else:
                settings.append((key, flag_value(key, text)))
        self.file_layers = [read_yaml(file) for file in self.files]
        self.flag_layers = _flag_layers(settings)
        #: The last value of each flag, by its key as it was typed.
        self.flags = dict(settings)

    @property
    def layers(self) -> list[Layer]:
        return [*self.file_layers, *self.flag_layers]

    @property
    def default_name(self) -> str | None:
        """The run's name if no setting gives one."""
        return self.files[0].stem if self.files else None

    def resuming(self, run: Path) -> str:
        """Write the command that resumes `run`. A secret's flag is left to the saved settings."""
        kept = []
        for key, _, words in self._typed:
            typed = shlex.join(words)
            if is_under(outside_stage(key), SOURCE_KEYS):  # The cache stands in for the password.
                kept.append(shlex.join(redact(words)))
            elif key != "ckpt_path" and redact(typed) == typed:
                kept.append(typed)
        return " ".join(["lightning fit", *kept, shlex.join(["--ckpt_path", str(run)])])


#: What a command is given: its words, read or not, or whole settings.
Arguments = list[str] | CommandLine | dict[str, Any]


def checked_line(words: Sequence[str]) -> CommandLine:
    """Read a command's words, and refuse a mistyped key without the wait for Lightning's import."""
    line = CommandLine(words)
    given = given_keys(line.layers)
    for key in given:
        if not is_under(key.replace("+.", "."), FIELDS):
            raise no_such_setting(key)
    # The merge checks a class's arguments. With saved weights, their settings may name the class.
    if not (given.get("ckpt_path") or given.get("model.init_from")):
        merge(line.layers)
    return line


def _split_into_flags(arguments: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each flag's key, the text of its value, and its words as they were typed."""
    words = iter(arguments)
    for word in words:
        flag, has_value, text = word.partition("=")
        key = "config" if flag == "-c" else flag.removeprefix("--")
        if key in (flag, ""):
            raise UserError(f"Cannot make sense of {word}.\nGive a setting as --NAME VALUE.")
        if has_value or key == "print_config":
            yield key, text, [word]
        elif (value := next(words, None)) is None or (value[:2] == "--" and value[2:3].isalpha()):
            raise UserError(f"{flag} needs a value.")
        else:
            yield key, value, [word, value]


def _flag_layers(flags: list[tuple[str, Any]]) -> list[Layer]:
    """Put the flags in one layer, where their order decides nothing and the last repeat wins.

    Only those that add to an earlier flag, such as a second callback, get later layers.
    """
    together: Layer = {}
    later: list[Layer] = []
    added_to: set[str] = set()
    for key, value in flags:
        adds = key.endswith("+") or (key in together and isinstance(value, dict))
        if adds or is_under(key, added_to):
            later.append({key: value})
            added_to.add(key.removesuffix("+"))
        else:
            together[key] = value
    # The flag replaces the tags of the files.
    earlier = [{"tags": None}] if "tags" in together else []
    return [*earlier, together, *later]


def flag_value(key: str, text: str) -> Any:
    """Read a flag's value. A name or a path stays as it was typed, be it `007` or `[old] a.txt`."""
    if text == "null":
        return None
    is_bracketed = text[:1] + text[-1:] in ("[]", "{}")
    if not text or _stays_text(outside_stage(key), is_bracketed=is_bracketed):
        return text
    if text.isdecimal():  # To YAML, 010 would be eight.
        return int(text)
    try:
        return load_yaml(text)
    except yaml.YAMLError as error:
        raise UserError(f"The value of --{key} is not valid YAML: {error}") from error


def _stays_text(key: str, *, is_bracketed: bool) -> bool:
    """Say whether a value is text. Under a key that takes more than text, brackets mean YAML."""
    is_option = key.rpartition(".")[0] in SOURCE_KEYS or names_a_source(key)
    if is_option and not key.endswith((".weight", ".max_tokens")):
        return True
    declared = FIELDS[key].type if key in FIELDS else None
    is_union = get_origin(declared) in (Union, UnionType)
    types = set(get_args(declared)) - {NoneType} if is_union else {declared}
    if types == {str} or key.startswith("tags."):
        return True
    takes_text = str in types or key == "sample_prompts+" or is_under(key, TRAINER_CLASS_KEYS)
    return takes_text and not is_bracketed
