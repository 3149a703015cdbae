"""A model folder in Hugging Face's layout: config.json, safetensors and a tokenizer's files.

Our own exports have that layout too. Only JSON, a template and safetensors are read, so nothing in
a folder can run.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lilm_lightning.checkpoints.hub.download import HubModel
from lilm_lightning.data import History, Tokenizer
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.errors import UserError

WAY_BACK = "Give the run that it came from, or a local export that this release has made of it."


@dataclass
class ModelFolder:
    """The files of a model. Each file on the Hub is fetched when it is first asked for."""

    path: Path
    hub: HubModel | None = None

    def __str__(self) -> str:
        return self.hub.repo if self.hub else str(self.path)

    @property
    def pinned(self) -> str:
        """A name that will always mean these same files."""
        return str(self.hub or self.path)

    def file(self, name: str) -> Path | None:
        if self.hub:
            return self.hub.file(name)
        return self.path / name if (self.path / name).is_file() else None

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a JSON object, which is empty if there is no such file."""
        if not (path := self.file(name)):
            return {}
        try:
            content: dict[str, Any] = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"Cannot read {path} as JSON: {error}.") from error
        return content

    @cached_property
    def config_json(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @property
    def is_export(self) -> bool:
        """Whether `lightning export` wrote it."""
        return "export_format" in self.config_json

    @property
    def has_exported_tokenizer(self) -> bool:
        return self.is_export and bool(self.file("tokenizer.json"))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer of one of our exports, whose files state the roles of its tokens."""
        tokenizer = load_pretrained(str(self.path))
        template = tokenizer.own_template
        return tokenizer.with_chat(template) if template and template.stop_tokens else tokenizer

    def history(self) -> History | None:
        """Read what the model was trained on, which only our exports say."""
        state = self.read_json("history.json") if self.is_export else None
        return History.from_state(state) if state else None


def read_safetensors(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= load_file(file)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot read {file}: {error}.\n"
                "Download it again. A clone made without Git LFS holds only pointers."
            ) from error
    return tensors
