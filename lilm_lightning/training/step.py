"""The parts of a step: its micro-batches, their loss terms, and the sums over them and the ranks.

Nothing here waits for the device.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lilm_lightning.data import IGNORE_INDEX, Batch
from lilm_lightning.data.batches.loaders import LossStats
from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives import Objective

# A term is logged as train/NAME, and these are taken.
_METRIC_NAMES = {
    *("perplexity", "lr", "grad_norm", "max_logit"),
    *("tokens", "flops", "stage", "skipped_steps"),
}


def split(batch: Batch, sizes: Sequence[int]) -> Iterator[tuple[Batch, bool]]:
    """Yield micro-batches of so many rows, each with whether it is the last.

    A tensor or list with an entry for each row is divided, and anything else is passed on whole.
    """
    rows, length = batch["inputs"].shape
    start = 0
    for size in sizes:
        stop, part = start + size, dict(batch)
        for key, value in batch.items():
            is_sequence = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim)
            if is_sequence and len(cast(Sequence[Any], value)) == rows:
                part[key] = cast(Sequence[Any], value)[start:stop]
        if "scored" in batch:
            first, last = (sum(batch["scored_counts"][:row]) for row in (start, stop))
            part["scored"] = batch["scored"][first:last] - start * length
        yield cast(Batch, part), stop == rows
        start = stop


class StepTotals:
    """Adds up a step's loss terms, and the loss of each source if there are several."""

    def __init__(self, sources: int = 1, *, count: float = 1, logs: bool = False) -> None:
        #: What the objective's sums are divided by. Labels may leave no token, and so no loss.
        self.count = count
        self.logs = logs
        self._sources = sources if sources > 1 else 0
        #: Each term's mean over the step. Until `reduce`, this rank's share of it.
        self.terms: dict[str, Tensor] = {}
        #: (2, sources): the summed loss and the scored tokens. None with a single source.
        self.by_source: Tensor | None = None
        self.max_logits: list[Tensor] = []

    def loss_terms(self, objective: Objective, model: LilmModel, batch: Batch) -> dict[str, Tensor]:
        """Return a micro-batch's share of each term's mean over the step, and add it up."""
        stats = batch["stats"] = LossStats(wants_max_logit=self.logs)
        with model.collect_terms() as layer_means, self._watching(model, batch):
            sums = objective.loss(model, batch)
        _check_terms(objective, sums, layer_means)
        share_of_rows = len(batch["inputs"]) / batch["step_rows"]
        terms = {name: total / (self.count or 1) for name, total in sums.items()}
        terms |= {name: mean * share_of_rows for name, mean in layer_means.items()}
        for name, term in terms.items():
            self.terms[name] = term.detach() + self.terms.get(name, 0)
        if stats.max_logit is not None:
            self.max_logits.append(stats.max_logit)
        if self._sources:
            self._add_by_source(batch, stats.token_losses)
        return terms

    @contextmanager
    def _watching(self, model: LilmModel, batch: Batch) -> Iterator[None]:
        """Serve an objective that simply calls `model(batch["inputs"])` for the full logits."""
        inputs, stats = batch["inputs"], batch["stats"]

        def keep_documents_apart(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if args and args[0].shape == inputs.shape and not kwargs:
                kwargs["documents"] = batch["documents"]
            return args, kwargs

        def note_logits(_: Any, args: Any, logits: Any) -> None:
            if len(args) == 1 and args[0] is inputs and logits.requires_grad:
                logits = logits.detach().float()
                stats.max_logit = logits.amax() if self.logs else None
                if self._sources:
                    stats.token_losses = F.cross_entropy(
                        logits.flatten(0, 1), batch["targets"].flatten(), reduction="none"
                    ).view_as(inputs)

        with ExitStack() as hooks:
            if "documents" in batch:
                hook = model.register_forward_pre_hook(keep_documents_apart, with_kwargs=True)
                hooks.enter_context(hook)
            if self.logs or self._sources:
                hooks.enter_context(model.register_forward_hook(note_logits))
            yield

    def _add_by_source(self, batch: Batch, losses: Tensor | None) -> None:
        if losses is None:
            return
        by_row = torch.stack((losses, batch["targets"] != IGNORE_INDEX)).sum(-1)[:, None]
        # Not index_add, whose order of additions on a GPU differs from run to run.
        numbers = torch.arange(self._sources, device=losses.device)
        sums = by_row.where(batch["sources"] == numbers[:, None], 0).sum(-1)
        self.by_source = sums if self.by_source is None else sums + self.by_source

    def reduce(self, grad_norms: Collection[Tensor], shards: int) -> Tensor:
        """Sum the totals over the ranks in one all-reduce, and return the whole gradient's norm.

        Lightning's `strategy.reduce` would add a barrier, at which the host waits for the device.

        Args:
            grad_norms: Of this rank's part of each gradient.
            shards: The first so many ranks hold the gradients between them.
        """
        norm: Tensor = torch.linalg.vector_norm(torch.stack(list(grad_norms)))
        if not dist.is_initialized():
            return norm
        names = sorted(self.terms)
        square = norm.square() if dist.get_rank() < shards else torch.zeros_like(norm)
        parts = [square[None], *(self.terms[name][None] for name in names)]
        if self.by_source is not None:
            parts.append(self.by_source.flatten())
        dist.all_reduce(packed := torch.cat(parts))
        self.terms = dict(zip(names, packed[1:].unbind(), strict=False))
        if self.by_source is not None:
            self.by_source = packed[1 + len(names) :].view_as(self.by_source)
        return packed[0].sqrt() if shards > 1 else norm


def _check_terms(objective: Objective, sums: Any, layer_means: dict[str, Tensor]) -> None:
    method = f"{type(objective).__name__}.loss"
    if not isinstance(sums, dict) or "loss" not in sums:
        raise UserError(f'{method} must return a dict of terms, as in {{"loss": total}}.')
    for name, total in sums.items():
        if not isinstance(total, Tensor) or total.ndim:
            raise UserError(
                f"The term {name!r} of {method} is not a tensor of one number.\n"
                "Sum it over the micro-batch with .sum()."
            )
    taken = (sums.keys() & layer_means.keys()) | (_METRIC_NAMES & {*sums, *layer_means})
    if taken:
        raise UserError(f"A loss term is named {min(taken)!r}, which is taken.\nRename it.")
