"""Reading the runs to compare: those of a study, or any others, sorted into variants."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lilm_lightning.checkpoints.finding import RUNS, branch_point
from lilm_lightning.config.yaml_file import flatten, suggestion
from lilm_lightning.errors import UserError
from lilm_lightning.runs.identity import SEED, Experiment, differences
from lilm_lightning.runs.metric_log import Curves
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import Examples, read_examples
from lilm_lightning.studies.compare.sampling_error import as_perplexity, as_stretches
from lilm_lightning.studies.eval_set import OF_TEXT
from lilm_lightning.studies.sweep import migrate
from lilm_lightning.studies.sweep.labels import numbered
from lilm_lightning.studies.sweep.study import Settings, at_rung, off_rung
from lilm_lightning.studies.sweep.study_folder import StudyFolder, VariantEntries
from lilm_lightning.studies.sweep.trial_dir import FAILED
from lilm_lightning.studies.sweep.tuning import sign_to_minimize

_STATES = {"RUNNING": "running", "KILLED": "interrupted", "FAILED": "crashed"}


class Run:
    """A finished run's record."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path
        self.facts = folder.facts()
        self.settings = flatten(folder.settings())
        self.seed: int = self.settings["seed_everything"]
        self.curves = whole_curves(folder)

    def final(self, metric: str) -> float | None:
        """The value at the last step. The score of an earlier checkpoint is not the run's."""
        if not (curve := self.curves.get(metric)):
            # A run that only scores has the cost of its weights among its facts.
            tokens, flops = self.facts.scored_tokens, self.facts.scored_flops
            return {"train/tokens": tokens, "train/flops": flops}.get(metric)
        if metric in ("perf/tokens_per_second", "perf/mfu"):
            values = list(curve.values())
            return statistics.median(values[1:] or values)  # The first step warms up.
        return curve.get(self._last_step(metric))

    def examples(self, metric: str) -> Examples | None:
        """The examples behind `final`, if the run has kept them."""
        if (value := self.final(metric)) is None or metric not in self.curves:
            return None
        step, (prefix, _, unit) = self._last_step(metric), metric.rpartition("/")
        if metric.startswith("eval/") or unit not in OF_TEXT:
            return read_examples(self.folder, step, metric)
        is_perplexity = unit == "perplexity"
        blocks = read_examples(self.folder, step, f"{prefix}/loss" if is_perplexity else metric)
        if blocks is None:
            return None
        return as_stretches(as_perplexity(blocks, value) if is_perplexity else blocks)

    def _last_step(self, metric: str) -> int:
        return max(self.curves.get("train/tokens") or self.curves[metric])


def whole_curves(run: RunFolder) -> Curves:
    """A run's metrics from its first step, though its ancestors may have taken the early ones."""
    curves: Curves = defaultdict(dict, run.metrics.curves())
    facts, tokens = run.facts(), curves.get("train/tokens", {})
    branched = branch_point(run, fetches=False) if facts.command == "fit" else None
    parent, start = branched or (None, 0)
    # A run that continues a staged one begins with a copy of its curves.
    before = whole_curves(parent) if parent and min(tokens, default=0) > start else {}
    if tokens and facts.flops_per_token:
        estimated = migrate.flops_curve(tokens, facts.flops_per_token, before, start)
        curves["train/flops"] = estimated | curves["train/flops"]
    is_same_text = parent and facts.validates_like(parent.facts())
    for key, curve in before.items():
        if key.startswith("train/") or (key.startswith("val/") and is_same_text):
            curves[key] = {step: v for step, v in curve.items() if step <= start} | curves[key]
    return dict(curves)


@dataclass
class MissingRun:
    """A seed without a finished run."""

    seed: int
    state: str
    problem: str = ""

    @property
    def is_failure(self) -> bool:
        return self.state in FAILED


@dataclass
class Trial:
    choice: Settings
    state: str
    score: float | None
    is_chosen: bool


@dataclass
class VariantRuns:
    """The runs of one variant."""

    name: str
    runs: list[Run] = field(default_factory=list)
    missing: list[MissingRun] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Empty outside a ladder.
    rung: str = ""
    tuning_metric: str = "val/loss"
    #: -1 if more of that metric is better, and 1 if less is.
    tuning_sign: int = 1

    @property
    def title(self) -> str:
        return at_rung(self.name, self.rung)


def find_study(target: str) -> StudyFolder | None:
    folders = map(StudyFolder, (Path(target), RUNS / "studies" / target))
    return next((folder for folder in folders if folder.exists()), None)


def variants_of_study(study: StudyFolder) -> list[VariantRuns]:
    return [_study_variant(study, entries) for entries in study.index().variants]


def _study_variant(study: StudyFolder, entries: VariantEntries) -> VariantRuns:
    variant = VariantRuns(
        off_rung(entries.name, entries.rung),
        notes=list(entries.notes),
        rung=entries.rung,
        tuning_metric=entries.tuning_metric,
    )
    if not entries.runs and not entries.notes:
        variant.notes.append("its tuning has not ended.")
    for entry in entries.runs:
        trial_dir = study.trial_dir(entry)
        if (state := trial_dir.state()) == "finished" and (run := trial_dir.run()):
            variant.runs.append(Run(run))
        else:
            variant.missing.append(MissingRun(entry.seed, state, trial_dir.problem()))
    variant.tuning_sign = sign_to_minimize(
        entries.tuning_metric, map(study.trial_dir, entries.trials)
    )
    chosen = {Path(entry.path).parent for entry in entries.runs}
    for entry in entries.trials:
        trial_dir, is_chosen = study.trial_dir(entry), Path(entry.path).parent in chosen
        score = trial_dir.score(entries.tuning_metric)
        variant.trials.append(Trial(entry.choice, trial_dir.state(), score, is_chosen))
    return variant


def variants_of_runs(targets: Sequence[str]) -> list[VariantRuns]:
    """Group runs that differ only in their seed. The first target's variant is the baseline."""
    folders = {run.path.resolve(): run for target in targets for run in _runs_at(target)}.values()
    experiments = {run: Experiment.of_run(run) for run in folders}

    def is_alike(run: RunFolder, other: RunFolder) -> bool:
        ours, theirs = experiments[run], experiments[other]
        # Two variants of a study may differ in nothing but a speed setting.
        is_same_version = ours.facts.study_version == theirs.facts.study_version
        return is_same_version and not differences(ours, theirs, ignoring=SEED)

    groups: list[list[RunFolder]] = []
    for run in folders:
        if group := next((g for g in groups if all(is_alike(run, other) for other in g)), None):
            group.append(run)
        else:
            groups.append([run])
    variants = [_loose_variant(runs) for group in groups for runs in _split_by_name(group)]
    for variant, name in zip(variants, numbered([v.name for v in variants]), strict=True):
        variant.name = name
    return variants


def _runs_at(target: str) -> list[RunFolder]:
    if study := find_study(target):
        entries = (entry for variant in study.index().variants for entry in variant.runs)
        return [run for entry in entries if (run := study.trial_dir(entry).run())]
    for path in (Path(target), RUNS / target):
        runs = [run for run in RunFolder.under(path, "**") if run.facts().command != "sweep"]
        if runs := [run for run in runs if run.facts().study_stage != "tuning"]:
            return runs
    known = [path.name for folder in (RUNS, RUNS / "studies") for path in folder.glob("*/")]
    hint = suggestion(target, known) or "Give a name from runs/ or runs/studies/, or a folder."
    raise UserError(f"There is no study or run called {target}.\n{hint}")


def _name(folder: RunFolder) -> str:
    info = folder.info()
    return at_rung(info.facts.study_variant or info.name, info.facts.study_rung or "")


def _split_by_name(runs: list[RunFolder]) -> list[list[RunFolder]]:
    """Split a group by name if a seed is there under two, as when speed settings differ."""
    named_seeds = {(_name(run), run.settings()["seed_everything"]) for run in runs}
    if len(named_seeds) == len({seed for _, seed in named_seeds}):
        return [runs]
    return [[run for run in runs if _name(run) == name] for name in dict.fromkeys(map(_name, runs))]


def _loose_variant(folders: list[RunFolder]) -> VariantRuns:
    variant = VariantRuns(" + ".join(dict.fromkeys(map(_name, folders))))
    by_seed = defaultdict(list)
    for folder in sorted(folders, key=lambda folder: folder.info().created):
        by_seed[folder.settings()["seed_everything"]].append(folder)
    for seed, repeats in sorted(by_seed.items()):
        if finished := [folder for folder in repeats if folder.status() == "FINISHED"]:
            variant.runs.append(Run(finished[-1]))
        else:
            state = _STATES[repeats[-1].status()]
            variant.missing.append(MissingRun(seed, state, f"See {repeats[-1].path}"))
        if len(finished) > 1:
            variant.notes.append(f"seed {seed} ran {len(finished)} times. Only the newest counts.")
    return variant
