"""A variant as a checked experiment, with the version that keeps its results apart."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

from lilm_lightning.checkpoints import retention
from lilm_lightning.config.layers import merge
from lilm_lightning.config.settings import decides_result, is_under
from lilm_lightning.config.sizing import SIZE, TOKENS
from lilm_lightning.config.yaml_file import flatten
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError, warn_once
from lilm_lightning.redaction import redact
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import SEED, Experiment, Training, differences, identity
from lilm_lightning.start.request import Request
from lilm_lightning.studies.eval_set import EvalSet
from lilm_lightning.studies.sweep.labels import label
from lilm_lightning.studies.sweep.metrics import metrics_of, require_scored
from lilm_lightning.studies.sweep.study import Settings, Study, Variant
from lilm_lightning.studies.sweep.trunks import Trunks
from lilm_lightning.training.build import (
    build_data,
    prepare_experiment,
    read_request,
)

_SET_BY_THE_STUDY = ("seed_everything", "name", "trainer.default_root_dir")
_LENGTHS = ("trainer.max_steps", "trainer.max_epochs")


class ChangedDuringSweep(UserError):
    def __init__(self, what: Collection[str]) -> None:
        names = (f"the code of {key[5:]}" if key.startswith("code.") else key for key in what)
        super().__init__(
            f"These have changed since the sweep began: {', '.join(names)}.\n"
            "Restore them, or run the sweep again to repeat the variants that they affect."
        )


@dataclass
class CheckedVariant:
    """A variant, with one choice of its tuned settings, whose data is prepared."""

    name: str
    #: Its layers, merged.
    settings: Settings
    experiment: Experiment
    #: The keys that the variant names.
    own_keys: list[str]
    eval_set: EvalSet
    #: For each stage, the cost of a step in "tokens" and in "flops".
    step_costs: list[dict[str, int]]
    #: On each node.
    devices: int
    nodes: int

    @cached_property
    def resolved(self) -> Settings:
        """Every setting, flat and as a run records it."""
        return flatten(self.experiment.stored_settings)

    @property
    def training(self) -> Training:
        return self.experiment.require_training()

    @property
    def version(self) -> str:
        """The name of its folder: a hash of its identity and of any speed setting that it names."""
        return digest(identity(self.experiment), speed_settings(self.resolved, self.own_keys))[:10]

    def cost(self, unit: str, steps: int | None = None) -> int:
        """The "tokens" or "flops" of the run's first `steps`, by default of all."""
        last = self.training.steps if steps is None else steps
        return sum(
            costs[unit] * max(0, min(stage.end or last, last) - stage.start)
            for stage, costs in zip(self.training.timeline.stages, self.step_costs, strict=True)
        )

    def trunks(self, seed: int, stage_ends: Collection[int]) -> Trunks:
        """The run's trunk keys under `seed`. `stage_ends` are those of all the study's runs."""

        def keys(steps: Collection[int]) -> dict[int, str]:
            # The identity has the tokenizer, without the control tokens of stages to come.
            scored = astuple(replace(self.eval_set, tokenizer=None))
            shared = seed, self.devices, self.nodes, scored
            return {n: digest(identity(self.experiment, n, "bits"), shared)[:16] for n in steps}

        saves = self.resolved["trainer.enable_checkpointing"] is not False
        usable = sorted(step for step in stage_ends if step < self.training.steps)
        return Trunks(keys(self.training.timeline.ends if saves else ()), keys(usable))


def speed_settings(flat: Settings, keys: Collection[str]) -> Settings:
    """The settings under `keys` that are no part of an identity."""
    return {k: v for k, v in sorted(flat.items()) if is_under(k, keys) and not decides_result(k)}


def require_unchanged(settings: Settings, before: Experiment) -> None:
    """Refuse settings that now lead to another experiment, as data, weights or code were edited."""
    request = read_request("fit", settings)
    _, now = prepare_experiment(request, build_data(request), stored=[before.facts])
    if changed := differences(before, now, ignoring=SEED):
        keys = (key.removesuffix(".text").removesuffix(".fingerprint") for key in changed)
        raise ChangedDuringSweep(dict.fromkeys(keys))


class VariantChecker:
    """Checks variants, and gives them the baseline's budget if the study asks for that."""

    def __init__(self, study: Study, admit: Callable[[Request, Settings], int]) -> None:
        self._study, self._admit = study, admit
        self._parsed: dict[str, Request] = {}
        self._checked: dict[str, CheckedVariant] = {}
        #: The file that each `init_from` meant at first, though its run may train on.
        self._weights: dict[Any, str] = {}
        #: The facts of the study's stored runs, whose hashes of users' code may still hold.
        self.stored: list[RunFacts] = []
        #: The baseline's tokens or FLOPs, for each rung.
        self._budgets: dict[str, int] = {}
        self._first_eval_set: tuple[str, EvalSet] | None = None

    def parse(self, variant: Variant, choice: Settings) -> Request:
        """Do the quick half of a check, which touches no data."""
        if (key := repr((variant.name, choice))) not in self._parsed:
            with _naming_the_variant(variant, choice):
                self._refuse_ignored(variant, choice)
                settings = self._merged(variant, choice)
                request = self._parsed[key] = read_request("fit", settings)
                layers = [*self._study.layers_of(variant), choice]
                _refuse_overruled(layers, request.settings.stages)
                require_scored(request.settings, metrics_of(self._study))
            if weights := request.weights:
                self._weights.setdefault(settings["model"]["init_from"], weights.pinned)
                retention.pin(weights.path)
        return self._parsed[key]

    def get(self, variant: Variant, choice: Settings) -> CheckedVariant:
        """The variant, with `choice` for the settings that it tunes."""
        if (key := repr((variant.name, choice))) not in self._checked:
            unit, rung = self._study.equal or "tokens", variant.rung.name
            if self._study.equal and rung not in self._budgets:
                baseline = self._study.baseline_of(variant)
                self._budgets[rung] = self._check(baseline, {}, {}).cost(unit)
            checked = self._check(variant, choice, {})
            with _naming_the_variant(variant, choice):
                lengths = _lengths(checked, unit, self._budgets.get(rung) or checked.cost(unit))
            if any(checked.resolved.get(name) != length for name, length in lengths.items()):
                checked = self._check(variant, choice, lengths)
            self._checked[key] = checked
            del self._parsed[key]
        return self._checked[key]

    def _merged(self, variant: Variant, *layers: Settings) -> Settings:
        # One seed for all checks. Each job has its own.
        settings = merge([*self._study.layers_of(variant), *layers, {"seed_everything": 0}])
        if settings.get("ckpt_path"):
            raise UserError("a study cannot set ckpt_path.\nUse model.init_from.")
        if pinned := self._weights.get(str(settings["model"].get("init_from"))):
            settings["model"]["init_from"] = pinned
        return settings

    def _refuse_ignored(self, variant: Variant, choice: Settings) -> None:
        study, own = self._study, flatten(variant.overrides | choice)
        for key in (*own, *flatten(variant.rung.settings)):
            if key in _SET_BY_THE_STUDY:
                raise UserError(f"the study sets {key} for each run.\nRemove it.")
        is_sized = all(SIZE in other.rung.settings for other in study.variants)
        if is_sized and any(SIZE in layer for layer in study.layers[study.bases :]):
            raise UserError(
                "the ladder gives every run its size.\nRemove size, or edit the ladder."
            )
        for key in own:
            sets_budget = variant is study.baseline_of(variant) and key not in choice
            if key in (*_LENGTHS, TOKENS) and self._study.equal and not sets_budget:
                raise UserError(f"`equal` decides its length.\nRemove {key}, or `equal`.")

    def _eval_set(self, variant: Variant, experiment: Experiment) -> EvalSet:
        """What a variant is scored on. `compare` would refuse another, but only after training."""
        limit = experiment.settings["trainer"]["limit_val_batches"]
        eval_set = EvalSet.of(experiment.facts, "val", limit)
        if not eval_set.tokens or limit == 0:
            raise UserError(
                "it has no validation text to be judged on.\n"
                "Give data.val, or a data.val_fraction above 0."
            )
        self._first_eval_set = self._first_eval_set or (variant.name, eval_set)
        name, first = self._first_eval_set
        if not eval_set.matches(first):
            raise UserError(
                f"it would be validated on other text than {name}.\n"
                "Give all variants one data.val under `settings`, and the same limit_val_batches."
            )
        return eval_set

    def _check(self, variant: Variant, choice: Settings, lengths: Settings) -> CheckedVariant:
        request = self.parse(variant, choice)
        with _naming_the_variant(variant, choice):
            settings = self._merged(variant, choice, lengths)
            if lengths:
                request = read_request("fit", settings)
            devices = self._admit(request, settings)
            nodes = request.settings.trainer["num_nodes"]
            data = build_data(request)
            module, experiment = prepare_experiment(request, data, devices * nodes, self.stored)
            eval_set = self._eval_set(variant, experiment)
        named = request.frozen.keys() & flatten(settings).keys()  # A teacher's run may train on.
        settings = merge([settings, {key: request.frozen[key].pinned for key in named}])
        for note in data.notes():
            if note.startswith("warning: "):
                warn_once(redact(note.removeprefix("warning: ")))
        step_costs = []
        for stage in data.timeline.stages:
            flops = stage.tokens_per_step * module.model.flops_per_token(stage.seq_len)
            step_costs.append({"tokens": stage.tokens_per_step, "flops": flops})
        own_keys = list(flatten(variant.overrides | choice))
        return CheckedVariant(
            variant.name, settings, experiment, own_keys, eval_set, step_costs, devices, nodes
        )


def _lengths(checked: CheckedVariant, unit: str, budget: int) -> Settings:
    """The settings that spend the budget, to the nearest step. Stages keep their shares of it."""
    lengths: Settings = {"trainer.max_epochs": None, TOKENS: None}
    scale, spent = budget / checked.cost(unit), 0
    for stage, costs in zip(checked.training.timeline.stages, checked.step_costs, strict=True):
        steps = round((scale * checked.cost(unit, stage.end) - spent) / costs[unit])
        if steps < 1:
            part = f"the share of its stage {stage.name}" if stage.name else "the whole budget"
            raise UserError(f"one of its steps costs more than {part}.\nLengthen the baseline.")
        lengths[f"stages.{stage.name}.steps" if stage.name else "trainer.max_steps"] = steps
        spent += steps * costs[unit]
    return lengths


def _refuse_overruled(layers: list[Settings], stages: Settings) -> None:
    """Refuse a key that was set last outside the stages, though the first stage goes over it."""
    if not stages:
        return
    name, first = next(iter(stages.items()))
    keys = [key for layer in layers for key in sorted(flatten(layer), key=_is_of_a_stage)]
    for own in filter(lambda key: key == "steps" or decides_result(key), first):
        overruled = _LENGTHS if own == "steps" else [own]
        setting_it = [key for key in keys if is_under(key, [*overruled, f"stages.{name}.{own}"])]
        if setting_it and is_under(last := setting_it[-1], overruled):
            raise UserError(
                f"its stages go over {last}.\n"
                f"Set stages.{name}.{last if own != 'steps' else own} instead."
            )


def _is_of_a_stage(key: str) -> bool:
    return key.startswith("stages.")


@contextmanager
def _naming_the_variant(variant: Variant, choice: Settings) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        with_choice = f" with {label(choice)}" if choice else ""
        raise UserError(f"In the variant {variant.name}{with_choice}: {error}") from error
