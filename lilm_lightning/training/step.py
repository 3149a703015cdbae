"""The parts of a step: its micro-batches, their loss terms, and the sums over them and the ranks.

Nothing here waits for the device.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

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


def prepare(objective: Objective, model: LilmModel, batch: Batch) -> Batch:
    """Have the objective prepare a step's batch, and keep the list of scored places true."""
    targets, version, scored = batch["targets"], batch["targets"]._version, batch.get("scored")
    batch = objective.prepare(model, batch)
    has_new_targets = batch["targets"] is not targets or targets._version != version
    if has_new_targets and batch.get("scored") is scored:
        batch.pop("scored", None)
    return batch


def count_over_ranks(objective: Objective, batch: Batch) -> Tensor | int:
    """Return what the step's sums are divided by. Every rank must call this."""
    kind = type(objective)
    is_plain = kind.prepare is Objective.prepare and kind.count is Objective.count
    if is_plain and "step_targets" in batch:
        return batch["step_targets"]  # The loader has counted them, which spares a collective.
    count = batch["inputs"].new_zeros((), dtype=torch.float32) + objective.count(batch)
    if dist.is_initialized():
        dist.all_reduce(count)
    return count.where(count > 0, 1)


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

    def __init__(
        self, count: Tensor | int = 1, rows: int = 1, sources: int = 1, *, logs: bool = False
    ) -> None:
        """`count` and `rows` are those of the whole step, over all ranks."""
        #: Labels may leave a step no token to score.
        self.has_loss = isinstance(count, Tensor) or count > 0
        self._count, self._rows = count if self.has_loss else 1, rows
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
        share_of_rows = len(batch["inputs"]) / self._rows
        terms = {name: total / self._count for name, total in sums.items()}
        terms |= {name: mean * share_of_rows for name, mean in layer_means.items()}
        for name, term in terms.items():
            self.terms[name] = term.detach() + self.terms.get(name, 0)
        if stats.max_logit is not None:
            self.max_logits.append(stats.max_logit)
        if self._sources and objective.is_cross_entropy and "sources" in batch:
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


def _held_by(objective: Objective) -> dict[str, Tensor | nn.Module]:
    # An objective that is a module keeps these apart from its plain attributes.
    held = dict(vars(objective))
    for registry in ("_parameters", "_buffers", "_modules"):
        held |= held.get(registry, {})
    return {name: value for name, value in held.items() if isinstance(value, Tensor | nn.Module)}


def move_to_device(objective: Objective, device: torch.device) -> None:
    """Move the tensors and modules that an objective holds, such as a frozen teacher."""
    for name, value in _held_by(objective).items():
        if isinstance(value, nn.Parameter):
            value.data = value.data.to(device)
        else:
            setattr(objective, name, value.to(device))


def require_no_trained_weights(objective: Objective) -> None:
    """Refuse an objective whose own weights have got gradients, which nothing would apply."""
    for value in _held_by(objective).values():
        weights = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(weight.is_leaf and weight.grad is not None for weight in weights):
            raise UserError(
                f"{type(objective).__name__} has weights of its own, which would be neither "
                "trained nor saved.\nPut them in a layer, or call requires_grad_(False)."
            )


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
