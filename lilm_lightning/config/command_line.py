"""Sorting a command's arguments into layers of settings and plain flags."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.checkpoints.saved_mixers import mixer_paths
from lilm_lightning.config.identity import is_under
from lilm_lightning.config.merging import CLASS_KEYS, SOURCE_KEYS, given_keys
from lilm_lightning.config.sizing import SIZE, TOKENS
from lilm_lightning.config.yaml_file import read_yaml
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

LAYER_TYPES = "model.config.layer_types"
_NUMBERS_OF_A_SOURCE = (".weight", ".max_tokens")


@dataclass
class CommandLine:
    """Sorted, so that flags win over files wherever they stand."""

    arguments: list[str]
    files: list[Path] = field(default_factory=list)
    #: Those for classes, mixers, sources and sizes, which jsonargparse would not merge as we do.
    layer_flags: list[dict[str, Any]] = field(default_factory=list)
    other_flags: list[str] = field(default_factory=list)
    #: The class paths that --mixer allows, or that a flag appends to layer_types.
    mixers: set[str] = field(default_factory=set)
    #: Read once, as a file may be a pipe, or be edited while the data is prepared.
    _contents: list[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        words = iter(self.arguments)
        wholes = (*CLASS_KEYS, *SOURCE_KEYS, "stages", SIZE, TOKENS, LAYER_TYPES)
        for word in words:
            flag, has_value, value = word.partition("=")
            key = flag.removeprefix("--")
            is_config = flag in ("--config", "-c")
            names_mixer = flag in ("--mixer", f"--{LAYER_TYPES}+")
            if not (is_config or names_mixer or is_under(key, wholes)) or key.endswith(".help"):
                self.other_flags.append(word)
                continue
            if not has_value and not (value := next(words, "")):
                raise UserError(f"{flag} needs a value.")
            if is_config:
                self.files.append(Path(value))
            elif names_mixer:
                self.mixers |= mixer_paths(flag_value(key, value))
                self.other_flags += [] if flag == "--mixer" else [f"{flag}={value}"]
            else:
                self.layer_flags.append({key: flag_value(key, value)})
        stages = ["", *(_stage_of(next(iter(flag))) for flag in self.layer_flags)]

        def place(flag: dict[str, Any]) -> tuple[int, bool]:
            """New stages keep their order. A class or a source is chosen before its options."""
            (key,) = flag
            return stages.index(_stage_of(key)), _outside_stage(key) not in wholes

        self.layer_flags.sort(key=place)

    def layers(self) -> list[dict[str, Any]]:
        if self._contents is None:
            self._contents = list(map(read_yaml, self.files))
        return [*self._contents, *self.layer_flags]

    def flags(self) -> dict[str, Any]:
        """The keys that flags set, flat. Only those of `layer_flags` have their values."""
        names = (
            word[2:].partition("=")[0].rstrip("+") for word in self.other_flags if word[:2] == "--"
        )
        return dict.fromkeys(names) | given_keys(self.layer_flags)

    def resuming(self, run: Path) -> str:
        """The command that continues `run`. A secret's flag is left to the saved settings."""
        flags: list[list[str]] = []
        for word in self.arguments:
            is_value = (
                flags and len(flags[-1]) == 1 and "=" not in flags[-1][0] and word[:2] != "--"
            )
            flags.append([*flags.pop(), word] if is_value else [word])
        kept = []
        for flag in flags:
            key, text = flag[0].partition("=")[0].removeprefix("--"), shlex.join(flag)
            is_source = is_under(_outside_stage(key), SOURCE_KEYS)  # The cache stands in for it.
            if key != "ckpt_path" and (is_source or redact(text) == text):
                kept.append(shlex.join(redact(flag)) if is_source else text)
        return " ".join(["lightning fit", *kept, shlex.join(["--ckpt_path", str(run)])])


def _stage_of(key: str) -> str:
    return key.split(".")[1] if key.startswith("stages.") else ""


def _outside_stage(key: str) -> str:
    return re.sub(r"^stages\.[^.]+\.", "", key)


def flag_value(key: str, text: str) -> Any:
    """YAML, except that a source's path and options stay text, such as `2024` or `[old] a.txt`."""
    own = _outside_stage(key)
    if is_under(own, SOURCE_KEYS) and not key.endswith(_NUMBERS_OF_A_SOURCE) and text != "null":
        is_bracketed = own in SOURCE_KEYS and text[:1] + text[-1:] in ("[]", "{}")
        if not is_bracketed:
            return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"The value of --{key} is not valid YAML: {text}") from error
