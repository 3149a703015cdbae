"""Serving each stage's objective: its context, its frozen models, its metrics and its hold-out."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lilm_lightning.config.metrics import fingerprint_of
from lilm_lightning.data.batches.prompt_rows import prompt_rows
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.data.token_cache import digest
from lilm_lightning.model import LilmModel
from lilm_lightning.objectives import Frozen, Objective
from lilm_lightning.objectives.context import Context
from lilm_lightning.objectives.frozen import forward_flops, freeze, frozen_of, plain_weights
from lilm_lightning.runs.user_code import source_of

if TYPE_CHECKING:
    from lilm_lightning.training.module import LilmModule


class Objectives(Callback):
    """Sets an objective up as its stage begins or resumes, and gathers what it logs."""

    def __init__(self) -> None:
        self._objective: Objective | None = None
        #: By the name of each frozen model: its FLOPs so far, and those of one token.
        self._flops, self._flops_per_token = Counter[str](), dict[str, int]()
        #: From a checkpoint or an earlier fit: the result of `_references`.
        self._saved: dict[str, dict[str, Tensor]] = {}
        #: A hash of the functions that the objective was given.
        self._code = ""
        #: Of the last step.
        self.metrics: dict[str, Tensor | float] = {}
        self.tokens = 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        module = cast("LilmModule", pl_module)
        objective = self._enter(module, module.stage)
        objective.context.step, objective.context.tokens = trainer.global_step, None
        if not objective.uses_dropout:
            _set_dropout(module.model, False)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert self._objective
        context = self._objective.context
        if not self._objective.uses_dropout:
            _set_dropout(cast("LilmModule", pl_module).model, True)
        context.means = {name: sums[1] / sums[0] for name, sums in context.take_logged().items()}
        self.tokens = context.stage.tokens_per_step if context.tokens is None else context.tokens
        self._flops.update({name: self.tokens * n for name, n in self._flops_per_token.items()})
        self.metrics = {f"train/{name}": mean for name, mean in context.means.items()}
        self.metrics |= {f"train/{name}_flops": float(n) for name, n in self._flops.items()}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved = self._references()  # A checkpoint may yet be saved.
        self._leave()

    def _enter(self, module: "LilmModule", stage: Stage) -> Objective:
        if self._objective and self._objective.context.stage is stage:
            return self._objective
        self._leave()
        objective = self._objective = module.objective_of(stage)
        arguments = module.model, module.data.tokenizer, stage, module.seed, module.device
        objective.context = Context(*arguments)
        functions = [getattr(objective, name) for name in objective.function_arguments]
        self._code = digest([getattr(f, "__name__", "") for f in functions], source_of(functions))
        is_under_way = module.global_step > stage.start
        saved = self._saved if is_under_way else {}
        self._saved = {}
        for name, frozen in frozen_of(objective).items():
            frozen.model = frozen.empty(module.config)
            self._flops_per_token[name] = forward_flops(frozen.model, stage.seq_len)
            _load(frozen, module, saved.get(f"{type(objective).__name__}.{name}"))
        return objective

    def _leave(self) -> None:
        if self._objective:
            for frozen in frozen_of(self._objective).values():
                del frozen.model
            del self._objective.context
        self._objective, self._flops_per_token = None, {}

    def _references(self) -> dict[str, dict[str, Tensor]]:
        """Give the weights that the stage began with, under names such as `DPO.reference`."""
        if self._objective is None:
            return self._saved
        return {
            f"{type(self._objective).__name__}.{name}": frozen.model.state_dict()
            for name, frozen in frozen_of(self._objective).items()
            if frozen.name is None
        }

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._flops:
            checkpoint["frozen"] = {"flops": dict(self._flops), "weights": self._references()}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            saved = checkpoint.get("frozen", {})
            self._flops, self._saved = Counter(saved.get("flops")), saved.get("weights", {})

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast("LilmModule", pl_module)
        if trainer.sanity_checking or trainer.state.fn != TrainerFn.FITTING:
            return
        stage = module.data.timeline.after(trainer.global_step - 1)
        if type(module.objective_of(stage)).validate is Objective.validate:
            return
        objective = self._enter(module, stage)
        # Each new shape would be compiled anew.
        eager = torch.compiler.set_stance("force_eager")
        with torch.no_grad(), trainer.precision_plugin.forward_context(), eager:
            model = objective.context.plain_model()
            for batch in module.data.held_out_batches(stage):
                objective.validate(model, trainer.strategy.batch_to_device(batch))
        logged = objective.context.take_logged(names_may_differ=True)
        scores = dict(_means_and_errors(logged))
        held_out = module.data.held_out_texts(stage)
        texts = [text.text_fingerprint for text in held_out]
        if objective.function_arguments and stage.reads == "prompts":
            texts += [prompt_rows(text, stage.seq_len).fingerprint for text in held_out]
        for name, (count, *_) in logged.items():
            if (key := f"val/{name}") == objective.ranked_by:
                # So that `compare` refuses a score on other pairs, or by another reward.
                scores[fingerprint_of(key)] = int(digest(texts, int(count), self._code)[:12], 16)
        module.scores |= scores
        trainer.callback_metrics.update({k: torch.tensor(float(v)) for k, v in scores.items()})


def _load(frozen: Frozen, module: "LilmModule", saved: dict[str, Tensor] | None) -> None:
    model = frozen.model
    if frozen.name is not None:
        weights = frozen.checkpoint.weights_for(model)
    else:
        model.head_rows = module.model.head_rows
        weights = saved or {k: weight.clone() for k, weight in plain_weights(module.model).items()}
    with module.trainer.precision_plugin.forward_context():
        freeze(model, weights, module.device)
    if module.model.is_compiled:
        model.is_compiled = True
        for block in model.blocks:
            block.compile(dynamic=False)


def _set_dropout(model: LilmModel, is_on: bool) -> None:
    for block in model.blocks:  # Not the model itself, which would stop recomputing activations.
        block.train(is_on)


def _means_and_errors(logged: dict[str, Tensor]) -> Iterator[tuple[str, float]]:
    for name, sums in logged.items():
        count, total, squares = sums.tolist()
        yield f"val/{name}", total / count
        if count > 1:
            variance = max(squares - total**2 / count, 0) / (count - 1)
            yield f"val/{name}_stderr", math.sqrt(variance / count)
