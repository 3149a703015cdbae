"""Sorting a command's arguments into layers of settings and plain flags."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lilm_lightning.errors import UserError
from lilm_lightning.experiment.layers import CLASS_KEYS
from lilm_lightning.experiment.yaml_file import read_yaml


@dataclass
class CommandLine:
    """Sorted, so that flags win over files wherever they stand."""

    arguments: list[str]
    files: list[Path] = field(default_factory=list)
    class_flags: list[dict[str, Any]] = field(default_factory=list)
    other_flags: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        words = iter(self.arguments)
        for word in words:
            flag, has_value, value = word.partition("=")
            key = flag.removeprefix("--")
            is_config = flag in ("--config", "-c")
            is_class = any(f"{key}.".startswith(f"{known}.") for known in CLASS_KEYS)
            if not (is_config or is_class) or key.endswith(".help"):
                self.other_flags.append(word)
                continue
            if not has_value and not (value := next(words, "")):
                raise UserError(f"{flag} needs a value.")
            if is_config:
                self.files.append(Path(value))
                continue
            try:
                self.class_flags.append({key: yaml.safe_load(value)})
            except yaml.YAMLError as error:
                raise UserError(f"The value of {flag} is not valid YAML: {value}") from error
        # A class is chosen before its arguments are checked against it.
        self.class_flags.sort(key=lambda flag: next(iter(flag)) not in CLASS_KEYS)

    def layers(self) -> list[dict[str, Any]]:
        return [*map(read_yaml, self.files), *self.class_flags]

    def resuming(self, run: Path) -> str:
        """The command that continues `run`."""
        kept, words = [], iter(self.arguments)
        for word in words:
            if word == "--ckpt_path":
                next(words, None)
            elif not word.startswith("--ckpt_path="):
                kept.append(word)
        return shlex.join(["lightning", "fit", *kept, "--ckpt_path", str(run)])
