"""Products in fp8, from torchao, with one scale for each tensor."""

from functools import cache

import torch
from torch import Tensor, nn

from lilm_lightning.data import Batch
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.model.layers import Projection
from lilm_lightning.objectives import NextToken, cross_entropy
from lilm_lightning.objectives.chunked_loss import Linear
from lilm_lightning.speedups.methods import use_in_training


@cache
def _float8_linear(device: torch.device) -> Linear:
    """Return `F.linear` in fp8. A CPU rounds alike, but multiplies in float32."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise UserError(
            'fp8 needs torchao.\nIn the project\'s folder: pip install ".[fp8]"'
        ) from None
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError("fp8 needs a GPU from Ada or Hopper on.\nTrain in bf16 on this one.")
    config = Float8LinearConfig(emulate=device.type != "cuda", pad_inner_dim=True)
    layer = convert_to_float8_training(nn.Linear(16, 16, bias=False, device="meta"), config=config)

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        out: Tensor = torch.func.functional_call(layer, {"weight": weight}, (x,))
        return out

    return linear


def use_float8_feed_forward(model: LilmModel) -> None:
    linear = _float8_linear(model.head.weight.device)

    def project(projection: Projection, x: Tensor) -> Tensor:
        return linear(x, projection.weight)

    for block in model.blocks:
        for projection in block.mlp.children():
            use_in_training(projection, "forward", project)


@cache
def _compiled_float8_linear(device: torch.device) -> Linear:
    return torch.compile(_float8_linear(device))


class Float8Head(NextToken):
    """NextToken, with the logits made in fp8.

    The head's two other products stay as they are: casting the logits' gradient for them would
    move about as many bytes as fp8 could save in time.
    """

    def loss(self, model: LilmModel, batch: Batch) -> dict[str, Tensor]:
        linear_on = _compiled_float8_linear if model.is_compiled else _float8_linear
        return {"loss": cross_entropy(model, batch, linear_on(batch["inputs"].device))}
