"""A variant as a checked experiment, with the version that keeps its results apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from lilm_lightning.config.checking import open_experiment
from lilm_lightning.config.identity import Identity
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.merging import merge
from lilm_lightning.errors import UserError
from lilm_lightning.studies.eval_set import EvalSet
from lilm_lightning.studies.sweep.study_file import Settings, Study, Variant, dotted_keys, label
from lilm_lightning.training.hardware import flops_per_token
from lilm_lightning.training.step_counting import planned_steps

_SET_BY_THE_STUDY = ("seed_everything", "name", "trainer.default_root_dir")
_LENGTHS = ("trainer.max_steps", "trainer.max_epochs")
# They may not stop a resume, but results with and without them are not alike.
_ALSO_DECIDING = ("model.init_from", "trainer.callbacks", "trainer.precision")


@dataclass
class CheckedVariant:
    settings: Settings
    version: str
    #: The fingerprints of its tokens, by split and source.
    data: dict[str, dict[str, str]]
    tokenizer: str
    steps: int
    tokens_per_step: int
    flops_per_token: int
    parameters: int
    devices: int
    nodes: int

    def cost_of_step(self, unit: str) -> int:
        return self.tokens_per_step * (self.flops_per_token if unit == "flops" else 1)


class Placement(Protocol):
    def devices_for(self, experiment: Experiment) -> int:
        """Check the trainer's settings, and give the devices that a run takes on each node."""


class VariantChecker:
    """Checks variants, and gives them the baseline's budget if the study asks for that."""

    def __init__(self, study: Study, placement: Placement) -> None:
        self._study, self._placement = study, placement
        self._parsed: dict[str, Experiment] = {}
        self._checked: dict[str, CheckedVariant] = {}
        self._budget: int | None = None
        self._exam: tuple[str, EvalSet] | None = None

    def parse(self, variant: Variant, choice: Settings) -> Experiment:
        """The quick half of a check, which touches no data."""
        if (key := repr((variant.name, choice))) not in self._parsed:
            with _blaming(variant, choice):
                self._refuse_ignored(variant, choice)
                self._parsed[key] = open_experiment(self._merged(variant, choice))
        return self._parsed[key]

    def get(self, variant: Variant, choice: Settings) -> CheckedVariant:
        """The variant, with `choice` for the settings that it tunes."""
        if (key := repr((variant.name, choice))) not in self._checked:
            if self._study.equal and self._budget is None:
                baseline = self._check(self._study.variants[0], {})
                self._budget = baseline.steps * baseline.cost_of_step(self._study.equal)
            self._checked[key] = self._check(variant, choice)
            del self._parsed[key]
        return self._checked[key]

    def _merged(self, variant: Variant, choice: Settings) -> Settings:
        settings = merge([*self._study.layers, variant.overrides, choice])
        if settings.get("ckpt_path"):
            raise UserError("a study cannot set ckpt_path.\nUse model.init_from.")
        return settings

    def _refuse_ignored(self, variant: Variant, choice: Settings) -> None:
        for key in dotted_keys(variant.overrides | choice):
            if key in _SET_BY_THE_STUDY:
                raise UserError(f"the study sets {key} for each run.\nRemove it.")
            sets_budget = variant is self._study.variants[0] and key not in choice
            if key in _LENGTHS and self._study.equal and not sets_budget:
                raise UserError(f"`equal` decides its length.\nRemove {key}, or `equal`.")

    def _require_same_exam(self, variant: Variant, experiment: Experiment) -> None:
        """`compare` would refuse to rank the runs, but only once they are paid for."""
        data = experiment.datamodule
        exam = EvalSet(
            data.tokenizer.fingerprint,
            sorted(data.fingerprints()["val"].values()),
            sorted(data.text_fingerprints()["val"].values()),
            experiment.config.trainer.limit_val_batches,
        )
        name, first = self._exam = self._exam or (variant.name, exam)
        if not exam.is_like(first):
            raise UserError(
                f"it would be validated on other text than {name}.\n"
                "Give all variants one data.val under `settings`, and the same limit_val_batches."
            )

    def _check(self, variant: Variant, choice: Settings) -> CheckedVariant:
        experiment = self.parse(variant, choice)
        data, trainer = experiment.datamodule, experiment.config.trainer
        with _blaming(variant, choice):
            devices = self._placement.devices_for(experiment)
            data.accumulation(devices * trainer.num_nodes)
            model = experiment.build_module().model
            data.prepare("fit")
            if not data.has_split("val") or trainer.limit_val_batches == 0:
                raise UserError(
                    "it has no validation text to be judged on.\n"
                    "Give data.val, or a data.val_fraction above 0."
                )
            self._require_same_exam(variant, experiment)
            recipe = CheckedVariant(
                self._merged(variant, choice),
                "",
                data.fingerprints(),
                data.tokenizer.fingerprint,
                planned_steps(trainer.max_steps, trainer.max_epochs, data),
                data.batch_size * data.seq_len,
                flops_per_token(model, data.seq_len),
                sum(parameter.numel() for parameter in model.parameters()),
                devices,
                trainer.num_nodes,
            )
            if self._study.equal and self._budget:
                recipe.steps = round(self._budget / recipe.cost_of_step(self._study.equal))
            if recipe.steps < 1:
                raise UserError("one of its steps costs more than the baseline's whole run.")
        length = {"trainer.max_steps": recipe.steps, "trainer.max_epochs": None}
        recipe.settings = merge([recipe.settings, length])
        resolved = merge([experiment.settings(), length])
        recipe.version = Identity.of(resolved, experiment.tags()).id[:10]
        return recipe


@contextmanager
def _blaming(variant: Variant, choice: Settings) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        with_choice = f" with {label(choice)}" if choice else ""
        raise UserError(f"In the variant {variant.name}{with_choice}: {error}") from error
