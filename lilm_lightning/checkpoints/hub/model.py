"""A Llama, Qwen3 or LFM2 of transformers, in a folder or on the Hub, read as a lilm model.

Only JSON, a template and safetensors are read, so nothing in it can run.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lilm_lightning.checkpoints.hub.config import Unsupported, lilm_config
from lilm_lightning.checkpoints.hub.download import HubModel, is_hub_model
from lilm_lightning.checkpoints.hub.layout import from_transformers, transformers_name
from lilm_lightning.checkpoints.hub.tokenizer import TOKENIZER_FILES, model_tokenizer
from lilm_lightning.checkpoints.own_export import WAY_BACK, check_export_format
from lilm_lightning.data import Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.runs.run_folder import RunFolder

#: A run's tag. It has the model_type of the imported model that its weights descend from.
IMPORTED_TAG = "init_from.model_type"

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LIMIT = "lilm computes the plain forms of Llama, Qwen3 and LFM2, and no others."


@dataclass
class ImportedModel:
    """Each part is fetched and read when it is first asked for."""

    folder: Path
    hub: HubModel | None = None

    @classmethod
    def find(cls, name: str | Path, root: Path, *, runs_first: bool = True) -> Self | None:
        """None if `name` means something else, such as a run or one of our own exports.

        With `runs_first`, a bare name means the run of that name, and `./name` the folder.
        """
        is_bare = Path(name).name == str(name)
        if runs_first and is_bare and (name == "last" or RunFolder.find(root / name)):
            return None
        path = Path(name).expanduser()
        if path.name in ("config.json", _WEIGHTS, _INDEX) and path.is_file():
            path = path.parent
        if is_hub_model(str(name), root):
            hub = HubModel.find(str(name))
            if not (config := hub.file("config.json")):
                raise UserError(f"The Hub has no config.json at {name}.\nCheck the name.")
            return cls(config.parent, hub)
        if (path / "adapter_config.json").is_file():
            raise UserError(
                f"{path} holds a PEFT adapter.\nMerge it into its model with merge_and_unload(), "
                "and give the folder of the result."
            )
        if not (path / "config.json").is_file() or (path / "run.json").is_file():
            return None
        found = cls(path)
        # A state_dict may lie beside a config of its maker's own, which has no model_type.
        default = None if found.published.keys() & {"architectures", "hidden_size"} else "lilm"
        return None if found.published.get("model_type", default) == "lilm" else found

    def __str__(self) -> str:
        return self.hub.repo if self.hub else str(self.folder)

    @property
    def pinned(self) -> str:
        """A name that will mean these same files."""
        return str(self.hub or self.folder)

    @property
    def short_name(self) -> str:
        return self.hub.repo.partition("/")[2] if self.hub else self.folder.resolve().name

    @cached_property
    def published(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @property
    def is_export(self) -> bool:
        """Whether `export --format transformers` wrote it."""
        return "export_format" in self.published

    @cached_property
    def config(self) -> LilmConfig:
        check_export_format(self.published, self)
        try:
            return lilm_config(self.published)
        except Unsupported as error:
            advice = WAY_BACK if self.is_export else _LIMIT
            raise UserError(f"{self} cannot be brought in: {error}.\n{advice}") from None
        except ValueError as error:
            raise UserError(f"The config.json of {self} is faulty: {error}") from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.file("tokenizer.json"):
            raise UserError(
                f"{self} has no tokenizer.json.\nPut the model in a folder, and add the file with "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
            )
        for name in TOKENIZER_FILES:
            self.file(name)
        configs = [self.read_json("generation_config.json"), self.published]
        return model_tokenizer(self.folder, self.read_json("tokenizer_config.json"), configs)

    @cached_property
    def weight_files(self) -> list[Path]:
        if whole := self.file(_WEIGHTS):
            return [whole]
        if not self.file(_INDEX):
            raise UserError(
                f"{self} has no {_WEIGHTS}. Weights in other formats are not read, as a pickle "
                "can run code.\nSave the model with save_pretrained() of transformers."
            )
        shards = self.read_json(_INDEX).get("weight_map")
        names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        if not names or any(Path(n).name != n or not n.endswith(".safetensors") for n in names):
            raise UserError(f"The {_INDEX} of {self} must list safetensors files beside it.")
        if missing := [name for name in names if not self.file(name)]:
            raise UserError(f"{self} lacks {missing[0]}, which its index lists.\nCopy it again.")
        return [self.folder / name for name in names]

    def weights(self) -> dict[str, Tensor]:
        """Keyed as in LilmModel, in the type that they were saved in."""
        found, config, kind = self._tensors(), self.config, self.published["model_type"]
        head = found.pop(_HEAD, None) if config.tie_embeddings else None
        if head is not None and not torch.equal(found.setdefault(_EMBEDDING, head), head):
            raise UserError(
                f"{self} has an output head of its own, but its config.json ties it to the "
                "embedding.\nSet tie_word_embeddings to false there."
            )
        with torch.device("meta"):
            shapes = {name: w.shape for name, w in LilmModel(config).state_dict().items()}
        weights = {}
        for name, shape in shapes.items():
            weight = found.pop(theirs := transformers_name(name, kind), None)
            if weight is not None and weight.dtype not in _DTYPES:
                raise UserError(f"{self} has quantised weights: {theirs} is {weight.dtype}.")
            if weight is None or weight.shape != shape:
                has = "absent" if weight is None else tuple(weight.shape)
                raise self._misfit(f"{theirs} is {has}, and should be {tuple(shape)}")
            weights[name] = from_transformers(name, weight, config)
        # Old versions saved RoPE's frequencies, which follow from the config.
        if extra := [name for name in found if not name.endswith("rotary_emb.inv_freq")]:
            raise self._misfit(f"there is no place for {min(extra)}")
        return weights

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not (path := self.file(name)):
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"Cannot read {path} as JSON: {error}.") from error
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold a JSON object.")
        return content

    def file(self, name: str) -> Path | None:
        if self.hub:
            return self.hub.file(name)
        return self.folder / name if (self.folder / name).is_file() else None

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for file in self.weight_files:
            try:
                tensors |= load_file(file)
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"Cannot read {file}: {error}.\n"
                    "Download it again. A clone made without Git LFS holds only pointers."
                ) from error
        return tensors

    def _misfit(self, what: str) -> UserError:
        return UserError(f"The weights of {self} do not fit its config.json: {what}.")
