"""A variant as a checked experiment, with the version that keeps its results apart."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any, Protocol

from lilm_lightning.checkpoints import retention
from lilm_lightning.config.checking import open_experiment
from lilm_lightning.config.course import Course
from lilm_lightning.config.flat_settings import flatten
from lilm_lightning.config.identity import SEED, Identity, decides_result, is_under
from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.merging import merge
from lilm_lightning.config.sizing import SIZE, TOKENS
from lilm_lightning.data.token_cache import digest
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from lilm_lightning.studies.eval_set import EvalSet
from lilm_lightning.studies.sweep.labels import label
from lilm_lightning.studies.sweep.study import Settings, Study, Variant, dotted_keys
from lilm_lightning.studies.sweep.trunks import Trunks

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
    settings: Settings
    identity: Identity
    #: Every setting, flat and without secrets.
    resolved: Settings
    #: The keys that the variant names.
    own_keys: list[str]
    course: Course
    eval_set: EvalSet
    #: For each stage, the cost of a step in "tokens" and in "flops".
    step_costs: list[dict[str, int]]
    parameters: int
    #: On each node.
    devices: int
    nodes: int

    @property
    def steps(self) -> int:
        return self.course.steps

    @property
    def version(self) -> str:
        """The identity, and whatever else the variant is about, such as a speed setting."""
        return digest(self.identity.id, speed_settings(self.resolved, self.own_keys))[:10]

    def cost(self, unit: str, steps: int | None = None) -> int:
        """Of the run's first `steps`, by default of all."""
        last = self.steps if steps is None else steps
        return sum(
            costs[unit] * max(0, min(stage.end or last, last) - stage.start)
            for stage, costs in zip(self.course.timeline.stages, self.step_costs, strict=True)
        )

    def trunks(self, seed: int, stage_ends: Collection[int]) -> Trunks:
        """`stage_ends` are those of all the study's runs."""

        def keys(steps: Collection[int]) -> dict[int, str]:
            # The trajectory has the tokenizer, without the control tokens of stages to come.
            scored = astuple(replace(self.eval_set, tokenizer=None))
            shared = seed, self.devices, self.nodes, scored
            return {step: digest(self.course.trajectory(step), shared)[:16] for step in steps}

        saves = self.resolved["trainer.enable_checkpointing"] is not False
        usable = sorted(step for step in stage_ends if step < self.steps)
        return Trunks(keys(self.course.timeline.ends if saves else ()), keys(usable))


def speed_settings(flat: Settings, keys: Collection[str]) -> Settings:
    """Those under `keys` that are no part of an identity."""
    return {k: v for k, v in sorted(flat.items()) if is_under(k, keys) and not decides_result(k)}


def require_unchanged(settings: Settings, identity: Identity) -> None:
    """The same settings lead to another experiment once data, weights or code are edited."""
    experiment = open_experiment(settings)
    experiment.datamodule.tokenizers.ask_servers()
    experiment.build_module()
    experiment.datamodule.prepare("fit")
    if differences := identity.differences(experiment.identity(), ignoring=SEED):
        keys = (key.removesuffix(".text").removesuffix(".fingerprint") for key in differences)
        raise ChangedDuringSweep(dict.fromkeys(keys))


class Placement(Protocol):
    def devices_for(self, experiment: Experiment) -> int:
        """Check the trainer's settings, and give the devices that a run takes on each node."""


class VariantChecker:
    """Checks variants, and gives them the baseline's budget if the study asks for that."""

    def __init__(self, study: Study, placement: Placement) -> None:
        self._study, self._placement = study, placement
        self._parsed: dict[str, Experiment] = {}
        self._checked: dict[str, CheckedVariant] = {}
        #: The file that each `init_from` meant at first, though its run may train on.
        self._weights: dict[Any, str] = {}
        #: The baseline's, for each rung.
        self._budgets: dict[str, int] = {}
        self._first_eval_set: tuple[str, EvalSet] | None = None

    def parse(self, variant: Variant, choice: Settings) -> Experiment:
        """The quick half of a check, which touches no data."""
        if (key := repr((variant.name, choice))) not in self._parsed:
            with _naming_the_variant(variant, choice):
                self._refuse_ignored(variant, choice)
                settings = self._merged(variant, choice)
                experiment = self._parsed[key] = open_experiment(settings)
                _refuse_overruled([*self._study.layers_of(variant), choice], experiment)
            if weights := experiment.weights:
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
        study, own = self._study, dotted_keys(variant.overrides | choice)
        for key in (*own, *dotted_keys(variant.rung.settings)):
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
        """`compare` would refuse runs with different ones, but only once they are paid for."""
        data, limit = experiment.datamodule, experiment.config.trainer.limit_val_batches
        if not data.has_split("val") or limit == 0:
            raise UserError(
                "it has no validation text to be judged on.\n"
                "Give data.val, or a data.val_fraction above 0."
            )
        eval_set = EvalSet(
            data.tokenizer.fingerprint,
            sorted(data.fingerprints()["val"].values()),
            sorted(data.text_fingerprints()["val"].values()),
            limit,
        )
        name, first = self._first_eval_set = self._first_eval_set or (variant.name, eval_set)
        if not eval_set.matches(first):
            raise UserError(
                f"it would be validated on other text than {name}.\n"
                "Give all variants one data.val under `settings`, and the same limit_val_batches."
            )
        return eval_set

    def _check(self, variant: Variant, choice: Settings, lengths: Settings) -> CheckedVariant:
        experiment = self.parse(variant, choice)
        with _naming_the_variant(variant, choice):
            settings = self._merged(variant, choice, lengths)
            if lengths:
                experiment = open_experiment(settings)
            data, nodes = experiment.datamodule, experiment.config.trainer.num_nodes
            devices = self._placement.devices_for(experiment)
            data.accumulation(devices * nodes)
            data.tokenizers.ask_servers()
            model = experiment.build_module().model
            data.prepare("fit")
            eval_set, course = self._eval_set(variant, experiment), experiment.course()
        step_costs = [
            {"tokens": tokens, "flops": tokens * model.flops_per_token(stage.seq_len)}
            for stage in course.timeline.stages
            for tokens in [stage.tokens_per_step]
        ]
        return CheckedVariant(
            variant.name,
            settings,
            experiment.identity(),
            flatten(redact(experiment.settings())),
            dotted_keys(variant.overrides | choice),
            course,
            eval_set,
            step_costs,
            sum(parameter.numel() for parameter in model.parameters()),
            devices,
            nodes,
        )


def _lengths(checked: CheckedVariant, unit: str, budget: int) -> Settings:
    """The settings that spend the budget, to the nearest step. Stages keep their shares of it."""
    lengths: Settings = {"trainer.max_epochs": None, TOKENS: None}
    scale, spent = budget / checked.cost(unit), 0
    for stage, costs in zip(checked.course.timeline.stages, checked.step_costs, strict=True):
        steps = round((scale * checked.cost(unit, stage.end) - spent) / costs[unit])
        if steps < 1:
            part = f"the share of its stage {stage.name}" if stage.name else "the whole budget"
            raise UserError(f"one of its steps costs more than {part}.\nLengthen the baseline.")
        lengths[f"stages.{stage.name}.steps" if stage.name else "trainer.max_steps"] = steps
        spent += steps * costs[unit]
    return lengths


def _refuse_overruled(layers: list[Settings], experiment: Experiment) -> None:
    """The first stage goes over the rest of the settings, also over those of a later layer."""
    if not experiment.stages:
        return
    (name, first), *_ = experiment.stages.items()
    keys = [key for layer in layers for key in sorted(dotted_keys(layer), key=_is_of_a_stage)]
    for own in filter(lambda key: key == "steps" or decides_result(key), first):
        overruled = _LENGTHS if own == "steps" else [own]
        last = next(
            (k for k in keys[::-1] if is_under(k, [*overruled, f"stages.{name}.{own}"])), ""
        )
        if is_under(last, overruled):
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
