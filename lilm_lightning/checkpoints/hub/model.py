"""A Llama, Qwen or LFM2 of transformers, in a folder or on the Hub, read as a lilm model."""

from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from lilm_lightning.checkpoints.hub.config import lilm_config
from lilm_lightning.checkpoints.hub.download import HubModel, is_hub_model
from lilm_lightning.checkpoints.hub.folder import WAY_BACK, ModelFolder, read_safetensors
from lilm_lightning.checkpoints.hub.layout import from_transformers, transformers_name
from lilm_lightning.checkpoints.hub.tokenizer import TOKENIZER_FILES, model_tokenizer
from lilm_lightning.checkpoints.migrate import require_readable_export
from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.published import ORIGINAL_TOKENIZER
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LIMIT = "lilm computes the plain forms of Llama, Qwen2, Qwen3 and LFM2, and no others."


class ImportedModel(ModelFolder):
    """A model for one of transformers' own classes. Each part is read when it is asked for."""

    @classmethod
    def open(cls, name: str, root: Path) -> Self | None:
        """Open the model, or give None if `name` is something else, such as a run in `root`."""
        if is_hub_model(name, root):
            hub = HubModel.resolve(name)
            config = hub.file("config.json")
            assert config, "resolve has found it"
            return cls(config.parent, hub)
        path = Path(name).expanduser()
        is_part = path.name in ("config.json", _WEIGHTS, _INDEX) and path.is_file()
        model = cls(path.parent if is_part else path)
        if model.file("adapter_config.json"):
            raise UserError(
                f"{model} holds a PEFT adapter.\nMerge it into its model with merge_and_unload(), "
                "and give the folder of the result."
            )
        # A state_dict may lie beside a config of its maker's own, which has no model_type.
        is_for_transformers = model.config_json.get("model_type") not in (None, "lilm")
        return model if is_for_transformers and not model.file("run.json") else None

    @property
    def short_name(self) -> str:
        return self.hub.repo.partition("/")[2] if self.hub else self.path.resolve().name

    @cached_property
    def config(self) -> LilmConfig:
        require_readable_export(self.config_json, self)
        try:
            return lilm_config(self.config_json)
        except ValueError as error:
            advice = WAY_BACK if self.is_export else _LIMIT
            raise UserError(f"{self} cannot be brought in: {error}.\n{advice}") from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.file("tokenizer.json"):
            raise UserError(
                f"{self} has no tokenizer.json.\nPut the model in a folder, and add the file with "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
            )
        for name in TOKENIZER_FILES:
            self.file(name)
        if self.is_export and self.file(ORIGINAL_TOKENIZER):
            return super().tokenizer
        configs = [self.read_json("generation_config.json"), self.config_json]
        return model_tokenizer(self.path, self.read_json("tokenizer_config.json"), configs)

    @cached_property
    def weight_files(self) -> list[Path]:
        if whole := self.file(_WEIGHTS):
            return [whole]
        if not (shards := self.read_json(_INDEX).get("weight_map")):
            raise UserError(
                f"{self} has no {_WEIGHTS}. Weights in other formats are not read, as a pickle "
                "can run code.\nSave the model with save_pretrained() of transformers."
            )
        names = sorted(set(shards.values()))
        if missing := [name for name in names if Path(name).name != name or not self.file(name)]:
            raise UserError(f"{self} lacks {missing[0]}, which must lie beside its index.")
        return [self.path / name for name in names]

    def weights(self) -> dict[str, Tensor]:
        """Read the weights under LilmModel's keys, in the type that they were saved in."""
        found = read_safetensors(self.weight_files)
        config, kind = self.config, self.config_json["model_type"]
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

    def _misfit(self, what: str) -> UserError:
        return UserError(f"The weights of {self} do not fit its config.json: {what}.")
