"""Sorting a command's arguments into layers of settings and plain flags."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.config.merging import CLASS_KEYS, SOURCE_KEYS
from lilm_lightning.config.yaml_file import read_yaml
from lilm_lightning.errors import UserError

_NUMBERS_OF_A_SOURCE = (".weight", ".max_tokens")


@dataclass
class CommandLine:
    """Sorted, so that flags win over files wherever they stand."""

    arguments: list[str]
    files: list[Path] = field(default_factory=list)
    #: Those for classes and sources, which jsonargparse would not merge as we do.
    layer_flags: list[dict[str, Any]] = field(default_factory=list)
    other_flags: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        words, wholes = iter(self.arguments), CLASS_KEYS + SOURCE_KEYS
        for word in words:
            flag, has_value, value = word.partition("=")
            key = flag.removeprefix("--")
            is_config = flag in ("--config", "-c")
            if not (is_config or _is_under(key, wholes)) or key.endswith(".help"):
                self.other_flags.append(word)
                continue
            if not has_value and not (value := next(words, "")):
                raise UserError(f"{flag} needs a value.")
            if is_config:
                self.files.append(Path(value))
            else:
                self.layer_flags.append({key: flag_value(key, value)})
        # A class or a source is chosen before its options are set.
        self.layer_flags.sort(key=lambda flag: next(iter(flag)) not in wholes)

    def layers(self) -> list[dict[str, Any]]:
        return [*map(read_yaml, self.files), *self.layer_flags]

    def resuming(self, run: Path) -> str:
        """The command that continues `run`."""
        kept, words = [], iter(self.arguments)
        for word in words:
            if word == "--ckpt_path":
                next(words, None)
            elif not word.startswith("--ckpt_path="):
                kept.append(word)
        return shlex.join(["lightning", "fit", *kept, "--ckpt_path", str(run)])


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def flag_value(key: str, text: str) -> Any:
    """YAML, except that a source's path and options stay text, such as `2024` or `[old] a.txt`."""
    if _is_under(key, SOURCE_KEYS) and not key.endswith(_NUMBERS_OF_A_SOURCE) and text != "null":
        is_bracketed = key in SOURCE_KEYS and text[:1] + text[-1:] in ("[]", "{}")
        if not is_bracketed:
            return text
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"The value of --{key} is not valid YAML: {text}") from error
