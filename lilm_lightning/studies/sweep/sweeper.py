"""Running a study: check everything, tune each variant, then run it under every seed."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType

from lilm_lightning.config.merging import merge
from lilm_lightning.errors import UserError
from lilm_lightning.runs.flat_settings import flatten
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.local import STOP_SIGNALS
from lilm_lightning.studies.sweep.parent_run import ParentRun
from lilm_lightning.studies.sweep.pool import Interrupted, Pool, Runner, Task, tell
from lilm_lightning.studies.sweep.study_file import (
    TUNING_SEED,
    Range,
    Settings,
    Study,
    Variant,
    dotted_keys,
    label,
)
from lilm_lightning.studies.sweep.study_folder import Entry, StudyFolder, VariantEntries
from lilm_lightning.studies.sweep.trial_dir import SETTLED
from lilm_lightning.studies.sweep.trunks import TRUNKS_TAG, Trunks
from lilm_lightning.studies.sweep.tuning import Tuner
from lilm_lightning.studies.sweep.variants import CheckedVariant, VariantChecker


class Sweep:
    """Once constructed, every variant is checked and its data is prepared. Nothing has run."""

    def __init__(self, study: Study, runner: Runner) -> None:
        self._study, self._runner = study, runner
        self._checker = VariantChecker(study, runner)
        self._entries = {variant.name: VariantEntries(variant.name) for variant in study.variants}
        self._owners: dict[str, list[str]] = {}
        self._tuners = {v.name: self._tuner(v) for v in study.variants if v.space}
        checks = [
            (variant, choice)
            for variant in study.variants
            for choice in (self._tuners[variant.name].choices_to_check() if variant.space else [{}])
        ]
        # All are parsed first, so that no typo waits for a corpus to be tokenized.
        first, *_ = [self._checker.parse(*check) for check in checks]
        self.folder = StudyFolder(first.root / "studies" / study.name)
        self.parent = ParentRun(self.folder, use_mlflow=first.config.trainer.logger is not False)
        checked_variants = [
            (variant.name, self._checker.get(variant, choice)) for variant, choice in checks
        ]
        self._first_checked = dict(reversed(checked_variants))
        self._earlier = self.folder.variants() if self.folder.exists() else []

    def _tuner(self, variant: Variant) -> Tuner:
        job_for = partial(self._trial_job, variant)
        if self._study.search is None:
            return Tuner(variant.space, job_for)
        from lilm_lightning.studies.sweep.search import Searcher

        space = dict(variant.space)
        lowest = {key: v.low if isinstance(v, Range) else v[0] for key, v in space.items()}
        parsed = flatten(self._checker.parse(variant, lowest).settings())
        for key, values in variant.space.items():
            takes_fractions = isinstance(parsed.get(dotted_keys({key: None})[0]), float)
            if isinstance(values, Range) and (
                takes_fractions or key == "trainer.gradient_clip_val"
            ):
                space[key] = Range(float(values.low), float(values.high), values.log)
        return Searcher(space, job_for, self._study.search)

    def overview(self) -> list[str]:
        lines = []
        width = max(len(name) for name in self._entries)
        for variant in self._study.variants:
            checked, search = self._first_checked[variant.name], self._study.search
            tokens = checked.steps * checked.tokens_per_step
            line = (
                f"  {variant.name:<{width}}  {checked.parameters:,} parameters, {checked.steps:,} "
                f"steps, {tokens:,} tokens, {tokens * checked.flops_per_token:.3g} FLOPs"
            )
            if tuner := self._tuners.get(variant.name):
                line += f", after {search.trials if search else len(tuner.choices_to_check())}"
                line += " trials"
            lines.append(line)
        seeds = ", ".join(map(str, self._study.seeds))
        return [f"{self._study.name}: {len(lines)} variants, seeds {seeds}", *lines]

    def run(self) -> None:
        """The parent run must be open."""
        pool, variants = Pool(self._runner), self._study.variants
        # Listed before any tuning, so that `compare` never finds the runs of an older version.
        jobs = {v.name: self._seed_jobs(v, {}) for v in variants if not v.space}
        for variant in variants:
            if variant.space:
                self._recall_trials(variant)
        self._save()
        with _stopping_on_signals():
            pool.run(task for tuner in self._tuners.values() for task in tuner.tasks())
            jobs |= {v.name: self._tuned_jobs(v) for v in variants if v.space}
            self._save()
            # Seed by seed, so that a study that is cut short can still be compared.
            columns = [jobs[variant.name] for variant in variants if jobs[variant.name]]
            queue = [job for row in zip(*columns, strict=True) for job in row]
            settled = sum(job.trial_dir.state() in SETTLED for job in queue)
            tell(f"{len(queue)} runs, of which {settled} are done already.")
            pool.run(map(Task, queue))

    def has_crashes(self) -> bool:
        """A divergence is a result. A crash, or a variant that cannot be tuned, is not."""
        return any(
            not entries.runs
            or any(self.folder.slot(e).state() == "crashed" for e in entries.runs + entries.trials)
            for entries in self._entries.values()
        )

    def _save(self) -> None:
        self.folder.save(list(self._entries.values()))

    def _tuned_jobs(self, variant: Variant) -> list[Job]:
        tuner, entries = self._tuners[variant.name], self._entries[variant.name]
        if (best := tuner.best()) is None:
            entries.notes.append("no trial finished, so it was not run.")
            return []
        entries.notes += tuner.doubts(best)
        tell(f"{variant.name}: chose {label(best)}")
        return self._seed_jobs(variant, best)

    def _seed_jobs(self, variant: Variant, choice: Settings) -> list[Job]:
        checked = self._checker.get(variant, choice)
        runs = [self._entry(variant, choice, seed) for seed in self._study.seeds]
        self._entries[variant.name].runs = runs
        return [self._job(variant, checked, entry) for entry in runs]

    def _trial_job(self, variant: Variant, choice: Settings) -> Job:
        entries, entry = self._entries[variant.name], self._entry(variant, choice, TUNING_SEED)
        if entry.path not in [trial.path for trial in entries.trials]:
            entries.trials.append(entry)
            self._save()
        return self._job(variant, self._checker.get(variant, choice), entry)

    def _recall_trials(self, variant: Variant) -> None:
        """A search goes on from the trials that were made on the variant as it is now."""
        tuner = self._tuners[variant.name]
        self._entries[variant.name].tuning_metric = tuner.metric
        earlier = [old for other in self._earlier for old in other.trials]
        for old in {old.path: old for old in earlier if tuner.can_recall(old.choice)}.values():
            with suppress(UserError):  # The edited variant may not take that choice.
                if self._entry(variant, old.choice, TUNING_SEED).path == old.path:
                    self._entries[variant.name].trials.append(old)
                    tuner.recalled.append(old.choice)

    def _entry(self, variant: Variant, choice: Settings, seed: int) -> Entry:
        checked = self._checker.get(variant, choice)
        # Variants with equal settings still get runs of their own.
        owners = self._owners.setdefault(checked.version, [])
        if variant.name not in owners:
            owners.append(variant.name)
        copy = owners.index(variant.name)
        version = f"{checked.version}-{copy + 1}" if copy else checked.version
        title = f"{variant.name} {label(choice)}" if seed == TUNING_SEED else variant.name
        tags = {f"data.{split}.fingerprint": json.dumps(d) for split, d in checked.data.items()}
        return Entry(seed, self.folder.place(version, title, seed), tags, choice)

    def _job(self, variant: Variant, checked: CheckedVariant, entry: Entry) -> Job:
        trial_dir, is_trial = self.folder.slot(entry), entry.seed == TUNING_SEED
        own = {
            "name": trial_dir.path.name,
            "seed_everything": entry.seed,
            "trainer.default_root_dir": str(trial_dir.path.parent),
            "tags": {
                "study": self._study.name,
                "study.run": self.parent.id,
                "study.variant": variant.name,
                "study.version": Path(entry.path).parent.name,
                TRUNKS_TAG: "{}",
                "study.stage": "tuning" if is_trial else "comparison",
            },
        }
        if checked.devices > 1 or self._runner.jobs > 1 or self._runner.is_detached:
            stated = checked.settings.get("trainer", {}).get("devices", "auto")
            own["trainer.devices"] = checked.devices if str(stated) in ("auto", "-1") else stated
        title = f"{variant.name}, " + (label(entry.choice) if is_trial else f"seed {entry.seed}")
        return Job(
            title,
            merge([checked.settings, own]),
            trial_dir,
            checked.steps,
            Trunks(),
            checked.devices,
            checked.nodes,
        )


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    received: list[int] = []

    def interrupt(number: int, _: FrameType | None) -> None:
        received.append(number)
        # A closing terminal sends several, which must not cut short the stopping of the runs.
        if len(received) == 1 or number == signal.SIGINT:
            raise Interrupted(number)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [n for n in STOP_SIGNALS if not (n == signal.SIGHUP and is_under_nohup)]
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
