"""Run the feed-forward networks once for tokens that several sequences begin with.

The answers to one prompt have the same hidden states at that prompt, and the feed-forward networks
are most of a layer. The result and the gradients change only by rounding.
"""

from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.data import Batch
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives.objective import TOKEN_MULTIPLE, token_log_probs


def answer_log_probs(model: LilmModel, batch: Batch, temperature: float = 1.0) -> Tensor:
    """Give each target's log-probability in a packed batch, as `token_log_probs` does."""
    if not _can_share(model):
        return token_log_probs(model, batch, temperature)[0]
    firsts, prefixes = _distinct_prefixes(batch)

    # Not by indexing, whose gradient adds in any order on the CPU.
    def select(_: Any, arguments: tuple[Tensor]) -> Tensor:
        return F.embedding(firsts, arguments[0].flatten(0, 1))

    def spread(_: Any, arguments: Any, output: Tensor) -> Tensor:
        return F.embedding(prefixes, output.flatten(0, 1).float()).to(output.dtype)

    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.mlp.register_forward_pre_hook(select))
            hooks.enter_context(block.mlp.register_forward_hook(spread))
        return token_log_probs(model, batch, temperature)[0]


def _can_share(model: LilmModel) -> bool:
    has_dropout = any(block.training for block in model.blocks)
    # Each count of tokens would be compiled anew, and a second pass would come without the hooks.
    is_plain = not (model.is_compiled or model.config.activation_checkpointing)
    return is_plain and not (has_dropout or model.config.has_user_layers)


def _distinct_prefixes(batch: Batch) -> tuple[Tensor, Tensor]:
    """Give the place at which each distinct prefix first ends, and each token's prefix."""
    inputs, numbers = batch["inputs"], dict[tuple[int, int], int]()
    firsts, prefixes = list[int](), list[int]()
    for tokens, documents in zip(inputs.tolist(), batch["documents"].tolist(), strict=True):
        current = None
        for token, document in zip(tokens, documents, strict=True):
            before = prefixes[-1] if document == current else -1
            current = document
            if (before, token) not in numbers:
                numbers[before, token] = len(firsts)
                firsts.append(len(prefixes))
            prefixes.append(numbers[before, token])
    firsts += [0] * (-len(firsts) % TOKEN_MULTIPLE)
    return inputs.new_tensor([firsts]), inputs.new_tensor(prefixes).view_as(inputs)
