"""Reading a model back from a stock architecture's tensors, whatever their layout.

A layout copies each weight to some place, perhaps times a constant, and puts filler around it. So
it is linear, and autograd knows where each weight went: the backward pass of a tensor picks the
weights out of it, each times its constant. No layout needs a second table for the way back.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor

from lilm_lightning.atomic import sha256_of
from lilm_lightning.checkpoints.migrate import require_readable_export
from lilm_lightning.checkpoints.own_export import CHECKSUMS, GGUF, SAFETENSORS, LilmWeights
from lilm_lightning.checkpoints.stock.architecture import Format, choose_architecture
from lilm_lightning.checkpoints.stock.blueprint import Blueprint
from lilm_lightning.checkpoints.stock.gguf_layout import layout_of
from lilm_lightning.checkpoints.stock.transformers_form import stock_weights
from lilm_lightning.data import History
from lilm_lightning.data.tokens.gguf_record import is_gguf, read_gguf
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmConfig, LilmModel

#: The key of an export's config that has the model's own, where the rest is a stock architecture's.
OWN_CONFIG = "lilm_config"


def own_config(config: LilmConfig, tokens: int) -> dict[str, Any]:
    """Give the config of the model in a stock export, which has no rows beyond its `tokens`."""
    return asdict(replace(config, vocab_size=min(config.vocab_size, tokens)))


@torch.inference_mode(False)
@torch.enable_grad()
def weights_from(
    stored: Callable[[str], Tensor], config: LilmConfig, format: Format, tokens: int
) -> dict[str, Tensor]:
    """Give a LilmModel's state_dict. `stored` gives a tensor of the export by its name."""
    choose_architecture(config, format)  # Refuses a user's layers, which building would import.
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in LilmModel(config).state_dict().items()}
    ones = {name: torch.ones(()).expand(shape).requires_grad_() for name, shape in shapes.items()}
    # A real model's state_dict would detach them.
    probe = cast(LilmModel, SimpleNamespace(config=config, state_dict=lambda: ones))
    blueprint = Blueprint.of(probe, format, tokens)

    def picked_out(made: Tensor, values: Tensor) -> dict[str, Tensor]:
        found = torch.autograd.grad(made, [*ones.values()], values, True, allow_unused=True)
        return {name: part for name, part in zip(ones, found, strict=True) if part is not None}

    weights = {}
    tensors = layout_of(blueprint).tensors() if format == "gguf" else stock_weights(blueprint)
    for name, made in tensors:
        if made.requires_grad:  # Otherwise it is all filler.
            constants = picked_out(made, made.detach())
            for key, scaled in picked_out(made, stored(name).float().view(made.shape)).items():
                weights[key] = scaled / constants[key]
    return weights


class StockExport(LilmWeights):
    """One of our exports for a stock architecture. This class reads a folder for transformers."""

    format: Format = "transformers"

    @staticmethod
    def open(path: Path) -> "StockExport | None":
        """Open the export, or give None if `path` is something else."""
        if is_gguf(path):
            return GgufExport(path)
        folder = StockExport(path)
        checksums, weights = folder.file(CHECKSUMS), folder.file(SAFETENSORS)
        if checksums and not weights and (file := folder.file(GGUF)):
            return GgufExport(file)
        if folder.file("adapter_config.json") or OWN_CONFIG not in folder.config_json:
            return None
        # Another program keeps our config, but trains the filler too.
        if not (checksums and weights and sha256_of(weights).encode() in checksums.read_bytes()):
            raise UserError(
                f"{path} has filler, so it comes back only as it was exported, and no "
                f"{CHECKSUMS} there lists its {SAFETENSORS}.\nGive the export that it came from."
            )
        return folder

    @cached_property
    def config(self) -> dict[str, Any]:
        require_readable_export(self.config_json, self)
        try:
            return asdict(LilmConfig(**self.config_json[OWN_CONFIG]))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"Cannot read the config of {self}: {error}.\n"
                "If the file is sound, upgrade lilm_lightning."
            ) from error

    def weights(self) -> dict[str, Tensor]:
        config, stored = LilmConfig(**self.config), self._stored()
        try:
            return weights_from(stored, config, self.format, self.config_json["vocab_size"])
        except (KeyError, RuntimeError) as error:
            raise UserError(f"The weights of {self} do not fit its config: {error}.") from error

    def _stored(self) -> Callable[[str], Tensor]:
        return super().weights().__getitem__


class GgufExport(StockExport):
    """A GGUF file, whose record has what a folder's JSON files have. Weights come dequantised."""

    format: Format = "gguf"

    @cached_property
    def config_json(self) -> dict[str, Any]:
        return dict(read_gguf(self.path)[1].get("config", {}))

    @property
    def has_exported_tokenizer(self) -> bool:
        return True

    def history(self) -> History | None:
        state = read_gguf(self.path)[1].get("history")
        return History.from_state(state) if state else None

    def _stored(self) -> Callable[[str], Tensor]:
        from gguf import dequantize

        found = {tensor.name: tensor for tensor in read_gguf(self.path)[0].tensors}
        return lambda name: torch.tensor(dequantize(found[name].data, found[name].tensor_type))
