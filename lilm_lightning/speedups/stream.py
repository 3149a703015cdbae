"""Two ways to move fewer bytes of the residual stream."""

import torch
from torch import Tensor

from lilm_lightning.model import LilmModel
from lilm_lightning.model.cache import LayerCache
from lilm_lightning.model.documents import Documents
from lilm_lightning.model.layers import Block, RMSNorm, Tokens
from lilm_lightning.model.rope import Rotation
from lilm_lightning.speedups.methods import use_in_training

#: The stream, and a branch that is yet to be added to it. A tuple would be read as loss terms.
Unsummed = list[Tensor]


def use_bf16_stream(model: LilmModel) -> None:
    """Keep the stream in bf16. The norms still find their statistics in float32."""
    for block in model.blocks:
        use_in_training(block, "layer_input", _in_bf16)


def _in_bf16(block: Block, x: Tensor, tokens: Tokens | None) -> Tensor:
    return x.to(torch.bfloat16)


def use_fused_sums(model: LilmModel) -> None:
    """Leave each layer's last sum to the next layer, whose norm is then in the same kernel.

    Compiling the whole stack would do that too. But it takes far longer, and under DDP no
    gradient could be sent before the last one was found.
    """
    last_dropout = model.blocks[-1].dropout

    def final_norm(norm: RMSNorm, stream: Unsummed) -> Tensor:
        x, branch = stream
        return RMSNorm.forward(norm, x + last_dropout(branch))

    for block in model.blocks:
        use_in_training(block, "forward", _without_last_sum)
    use_in_training(model.final_norm, "forward", final_norm)


def _without_last_sum(
    block: Block,
    stream: Tensor | Unsummed,
    rotation: Rotation,
    cache: LayerCache | None = None,
    documents: Documents | None = None,
    tokens: Tokens | None = None,
) -> Unsummed:
    x = stream if isinstance(stream, Tensor) else stream[0] + block.dropout(stream[1])
    x = block.layer_input(x, tokens)
    x = x + block.dropout(block._mixed(block.norm1(x), rotation, cache, documents, tokens))
    return [x, block.mlp(block.norm2(x))]
