"""What an objective can ask of the run that it is part of, and tell it."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lilm_lightning.data import Tokenizer
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.escaping import printable
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives.frozen import Frozen, freeze, plain_weights
from lilm_lightning.redaction import redact


class Context:
    """An objective's `context` during one stage.

    Attributes:
        tokenizer: The run's, with its chat template.
        stage: It has `seq_len` and `micro_batch_size`.
        seed: The run's `seed_everything`.
        step: The steps that have been taken.
        means: What `log` was given in the last step, as means over all devices.
        tokens: The tokens of this step over all devices, if `prepare` has made rows of its own.
    """

    def __init__(
        self, model: LilmModel, tokenizer: Tokenizer, stage: Stage, seed: int, device: torch.device
    ) -> None:
        self.tokenizer, self.stage, self.seed, self.device = tokenizer, stage, seed, device
        self.step = 0
        self.means: dict[str, Tensor] = {}
        self.tokens: int | None = None
        self.is_compiled = model.is_compiled
        self._model = model
        self._copy: LilmModel | None = None
        self._sums: dict[str, Tensor] = {}
        self._warned_of: set[str] = set()

    def plain_model(self) -> LilmModel:
        """Give the model as it is now, to sample from. Every device must call this.

        It is neither compiled nor sharded, so each device can make as many passes as it needs.
        """
        self._copy = self._copy or Frozen().empty(self._model.config)
        self._copy.head_rows = self._model.head_rows
        return freeze(self._copy, plain_weights(self._model), self.device)

    def log(self, name: str, values: Tensor | Sequence[float]) -> None:
        """Log the mean of all values that a step gives for this name, as `train/NAME`.

        Every device must log the same names. In `validate`, it is `val/NAME`.
        """
        values = torch.as_tensor(values, dtype=torch.float32, device=self.device).detach()
        sums = torch.stack([values.new_tensor(values.numel()), values.sum(), values.square().sum()])
        self._sums[name] = sums + self._sums.get(name, 0)

    def gather(self, values: list[Any]) -> list[Any]:
        """Join the lists of all devices, each of which must call this."""
        if not dist.is_initialized():
            return values
        lists: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(lists, values)
        return [value for each in lists for value in each]

    def take_logged(self, *, names_may_differ: bool = False) -> dict[str, Tensor]:
        """Give each name's count, sum and sum of squares over all devices, and start anew."""
        sums, self._sums = self._sums, {}
        names = sorted(set(self.gather(list(sums)) if names_may_differ else sums))
        if not (names and dist.is_initialized()):
            return sums
        nothing = torch.zeros(3, dtype=torch.float32, device=self.device)
        table = torch.stack([sums.get(name, nothing) for name in names])
        dist.all_reduce(table)
        return dict(zip(names, table.unbind(), strict=True))

    def warn_once(self, subject: str, text: str) -> None:
        """Print a warning, unless this device has printed one on that subject in this stage."""
        if subject not in self._warned_of:
            self._warned_of.add(subject)
            print(f"warning: {printable(redact(text))}", file=sys.stderr, flush=True)
