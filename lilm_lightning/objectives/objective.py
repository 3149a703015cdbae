"""The interface of an objective, the default one, and the losses that hold no full logits."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX, Batch, Tokenizer
from lilm_lightning.data.batches.timeline import Reads
from lilm_lightning.model import LilmModel
from lilm_lightning.model.layers import project
from lilm_lightning.objectives import chunked_loss
from lilm_lightning.objectives.context import Context

# Fast products need aligned sizes, and a CPU builds a kernel for each size that it meets.
TOKEN_MULTIPLE = 32


class Objective:
    """Decides what a step minimises. A subclass writes `loss`, and may change the rest."""

    #: What the rows of its batches hold.
    reads: Reads = "tokens"
    #: Whether its `loss` is one, and so has a perplexity, a part for each source, and spikes.
    is_cross_entropy = True
    uses_dropout = True
    #: The metric that ranks checkpoints and a study's runs by default, if not `val/loss`.
    ranked_by: ClassVar[str | None] = None
    #: The arguments that are paths of a user's functions, whose source counts as its own does.
    #: It keeps each function under the argument's name.
    function_arguments: ClassVar[tuple[str, ...]] = ()
    #: It is set as each of its stages begins.
    context: Context

    def check(self, tokenizer: Tokenizer, seq_len: int) -> None:
        """Refuse what it cannot work with. It is called for each stage, before the run starts."""

    def prepare(self, model: LilmModel, batch: Batch) -> Batch:
        """Change or add to this device's share of a step, before it is split into micro-batches."""
        return batch

    def count(self, batch: Batch) -> Tensor | float:
        """Count what the terms are means over, in this device's share. The devices' are added."""
        return (batch["targets"] != IGNORE_INDEX).sum()

    def loss(self, model: LilmModel, batch: Batch) -> dict[str, Tensor]:
        """Return named terms, each summed over the micro-batch. The main one is named `loss`."""
        raise NotImplementedError(f"{type(self).__name__} has no method loss(self, model, batch).")

    def validate(self, model: LilmModel, batch: Batch) -> None:
        """Give `context.log` what it measures on a batch of held-out pairs or prompts."""


class NextToken(Objective):
    """The cross-entropy of the next token, averaged over the scored tokens of a step."""

    def loss(self, model: LilmModel, batch: Batch) -> dict[str, Tensor]:
        return {"loss": cross_entropy(model, batch)}


def cross_entropy(model: LilmModel, batch: Batch, linear: chunked_loss.Linear = project) -> Tensor:
    """Return the cross-entropy, summed over the scored tokens. `linear` makes the logits."""
    return chunked(model, batch, None, linear)


def chunked(
    model: LilmModel,
    batch: Batch,
    score: chunked_loss.Score | None,
    linear: chunked_loss.Linear = project,
) -> Tensor:
    """Sum the losses that `score` gives for each chunk of the scored tokens' logits."""
    scored, stats = _ScoredTokens(batch), batch.get("stats")
    details = chunked_loss.LossDetails(
        compiled=model.is_compiled,
        length_varies="scored" in batch,
        wants_max_logit=bool(stats and stats.wants_max_logit),
        linear=linear,
        score=score,
    )

    def read_out(hidden: Tensor, head: Tensor) -> Tensor:
        return chunked_loss.summed_loss(scored.select(hidden), head, scored.targets, details)

    loss: Tensor = model(batch["inputs"], read_out, documents=batch.get("documents"))
    if stats and loss.requires_grad:
        assert details.token_losses is not None
        stats.token_losses, stats.max_logit = scored.spread(details.token_losses), details.max_logit
    return loss


@torch.no_grad()
def scored_states(model: LilmModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the last hidden states of the tokens that `chunked` scores, and the head's weight."""
    scored = _ScoredTokens(batch)

    def read_out(hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        return scored.select(hidden).flatten(0, -2), head.to(hidden.dtype)

    states, head = model(batch["inputs"], read_out, documents=batch.get("documents"))
    return states, head


def token_log_probs(
    model: LilmModel, batch: Batch, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability, and the log-sum-exp of the logits at its position.

    Both are differentiable, have the shape of the targets, and are 0 where nothing is scored.
    """
    scored, stats = _ScoredTokens(batch), batch.get("stats")
    details = chunked_loss.LossDetails(
        compiled=model.is_compiled, wants_max_logit=bool(stats and stats.wants_max_logit)
    )

    def read_out(hidden: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        hidden = scored.select(hidden if temperature == 1 else hidden / temperature)
        return chunked_loss.log_probs(hidden, head, scored.targets, details)

    log_probs, log_sums = model(batch["inputs"], read_out, documents=batch.get("documents"))
    log_probs, log_sums = scored.spread(log_probs), scored.spread(log_sums)
    if stats and log_probs.requires_grad:
        stats.token_losses, stats.max_logit = -log_probs.detach(), details.max_logit
    return log_probs, log_sums


def evaluation_losses(model: LilmModel, batch: Batch) -> Tensor:
    """Return the cross-entropy of each scored token, without a gradient and in no fixed shape."""
    scored = _ScoredTokens(batch)

    def read_out(hidden: Tensor, head: Tensor) -> Tensor:
        return chunked_loss.token_losses(scored.select(hidden), head, scored.targets)

    losses: Tensor = model(batch["inputs"], read_out, documents=batch.get("documents"))
    return losses


class _ScoredTokens:
    """Keeps prompts and padding away from the head, the largest product in a small model.

    The batch lists the scored positions, so nothing here waits for the device.
    """

    def __init__(self, batch: Batch) -> None:
        self._positions, self._all_targets = batch.get("scored"), batch["targets"]
        self.targets = self._all_targets
        if self._positions is not None:
            count = len(self._positions)
            # With none, one idle block still gives every weight its gradient, which DDP awaits.
            self._padding = -count % TOKEN_MULTIPLE if count else TOKEN_MULTIPLE
            chosen = self._all_targets.flatten().index_select(0, self._positions)
            self.targets = F.pad(chosen, (0, self._padding), value=IGNORE_INDEX)

    def select(self, hidden: Tensor) -> Tensor:
        """Return the hidden states that go with `targets`."""
        if self._positions is None:
            return hidden
        chosen = hidden.flatten(0, -2).index_select(0, self._positions)
        return F.pad(chosen, (0, 0, 0, self._padding))

    def spread(self, values: Tensor) -> Tensor:
        """Put a value for each of `targets` back in the batch's shape, with 0 between them."""
        if self._positions is None:
            return values
        flat = values.new_zeros(self._all_targets.numel())
        flat = flat.index_copy(0, self._positions, values[: len(self._positions)])
        return flat.view_as(self._all_targets)
