"""Running a study: check everything, tune each variant, then run it under every seed.

A run's folder is VERSION/NAME-seed-N, where the version is a hash of the variant's identity. So
running a study again finds what is done, and an edited variant starts afresh beside its old runs.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from lilm_lightning.config.layers import merge
from lilm_lightning.errors import UserError
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.identity import Experiment, identity
from lilm_lightning.runs.user_code import user_files
from lilm_lightning.studies.sweep import tuning
from lilm_lightning.studies.sweep.job import Job
from lilm_lightning.studies.sweep.labels import label
from lilm_lightning.studies.sweep.metrics import metrics_of, require_scored_alike, shared_ranking
from lilm_lightning.studies.sweep.migrate_versions import version_folder
from lilm_lightning.studies.sweep.overview import overview
from lilm_lightning.studies.sweep.pool import Pool, Runner, Task
from lilm_lightning.studies.sweep.progress import log_progress
from lilm_lightning.studies.sweep.study import (
    TUNING_SEED,
    Search,
    Settings,
    Study,
    Variant,
    at_rung,
)
from lilm_lightning.studies.sweep.study_folder import Entry, Index, StudyFolder, VariantEntries
from lilm_lightning.studies.sweep.trial_dir import FINAL_STATES
from lilm_lightning.studies.sweep.trunks import stored_runs
from lilm_lightning.studies.sweep.variants import CheckedVariant, VariantChecker, require_unchanged

if TYPE_CHECKING:  # Optuna is optional.
    from lilm_lightning.studies.sweep.search import Searcher


class Sweep:
    """A study that is ready to run. Constructing it checks each variant and prepares its data."""

    def __init__(self, study: Study, runner: Runner) -> None:
        self._study, self._runner = study, runner
        self._checker = VariantChecker(study, runner.admit)
        self._entries = {v.name: VariantEntries(v.name, rung=v.rung.name) for v in study.variants}
        #: By version, the names of the variants that have it.
        self._owners: dict[str, list[str]] = {}
        #: The variants that have trials of their own.
        self._tuned = [v for v in study.variants if v.space and not v.tuned_at]
        self._choices = {
            v.name: tuning.choices_to_check(v.space, is_search=study.search is not None)
            for v in study.variants
        }
        # All are parsed first, so that no typo waits for a corpus to be tokenized.
        first, *_ = requests = [
            self._checker.parse(v, choice)
            for v in study.variants
            for choice in self._choices[v.name]
        ]
        self._metrics = metrics_of(study) or shared_ranking([each.settings for each in requests])
        #: The user's own files that any variant names.
        self.code: dict[str, bytes] = {}
        for request in requests:
            self.code |= user_files(request.settings.as_dict())
        self.folder = StudyFolder(first.settings.root / "studies" / study.name)
        self.use_mlflow = first.settings.trainer["logger"] is not False
        self._parent_id = ""
        stored = self._checker.stored = [run.facts() for run in stored_runs(self.folder.path)]
        self._checked = {
            v.name: [self._checker.get(v, choice) for choice in self._choices[v.name]]
            for v in study.variants
        }
        self._refuse_equal_rungs()
        facts = (each.experiment.facts for choices in self._checked.values() for each in choices)
        settings = (request.settings for request in requests)
        require_scored_alike(list(zip(settings, facts, strict=True)), self._metrics)
        search = study.search
        self._searchers = {v.name: self._searcher(v, search) for v in self._tuned if search}
        self._earlier = self.folder.index()
        self._stage_ends = {step for facts in stored for step in facts.study_trunks or {}}
        for checked in (checked for choices in self._checked.values() for checked in choices):
            self._stage_ends.update(checked.training.timeline.ends)

    def _refuse_equal_rungs(self) -> None:
        """Refuse rungs that are one experiment, over which any gain would seem to hold."""
        rungs: dict[tuple[str, str], str] = {}
        for variant in self._study.variants:
            key = variant.plain_name, identity(self._checked[variant.name][0].experiment)
            if (other := rungs.setdefault(key, variant.rung.name)) != variant.rung.name:
                raise UserError(
                    f"The variant {variant.plain_name} is the same experiment at {other} and at "
                    f"{variant.rung.name}.\nRemove a rung, or the settings that undo it."
                )

    def _searcher(self, variant: Variant, search: Search) -> "Searcher":
        from lilm_lightning.studies.sweep.search import Searcher, with_fractions

        space = with_fractions(variant.space, self._checked[variant.name][0].resolved)
        metric = self._tuning_metric(variant)
        return Searcher(space, search, metric, partial(self._trial_job, variant))

    def _tuning_metric(self, variant: Variant) -> str:
        return self._metrics[0] if self._metrics else tuning.loss_metric(variant.space)

    def overview(self) -> list[str]:
        return overview(self._study, self._checked)

    def run(self, parent_id: str) -> None:
        """Tune, and then train every seed that is missing, as children of the study's own run."""
        self._parent_id = parent_id
        pool, variants = Pool(self._runner), self._study.variants
        # Listed before any tuning, so that `compare` never finds the runs of an older version.
        jobs = {v.name: self._seed_jobs(v, {}) for v in variants if not v.space}
        trials = self._trials()
        self._save()
        pool.run(trials)
        jobs |= {v.name: self._tuned_jobs(v) for v in variants if v.space}
        self._save()
        queue = list(self._queue(jobs))
        done = sum(task.job.trial_dir.state() in FINAL_STATES for task in queue)
        log_progress(f"{len(queue)} runs, of which {done} are done already.")
        pool.run(queue)

    def _trials(self) -> Iterable[Task]:
        """The tuning trials of all variants. A search draws each only when it is asked for."""
        for variant in self._tuned:
            self._entries[variant.name].tuning_metric = self._tuning_metric(variant)
        if self._study.search:
            searches = [self._searchers[v.name].tasks(self._reuse_trials(v)) for v in self._tuned]
            return chain.from_iterable(searches)
        grid = [(v, choice) for v in self._tuned for choice in self._choices[v.name]]
        return _in_order(Task(self._trial_job(variant, choice)) for variant, choice in grid)

    def _queue(self, jobs: dict[str, list[Job]]) -> Iterator[Task]:
        """Order the runs by the cost of their rung, then by seed, so a partial study compares."""
        rungs: dict[str, list[str]] = {}
        for variant in self._study.variants:
            rungs.setdefault(variant.rung.name, []).append(variant.name)
        for names in sorted(rungs.values(), key=lambda n: self._checked[n[0]][0].cost("flops")):
            for row in zip(*(jobs[name] for name in names if jobs[name]), strict=True):
                yield from _in_order(map(Task, row))

    def has_crashes(self) -> bool:
        """Whether a run crashed or a variant could not be tuned. A divergence is a result."""
        variants = self._entries.values()
        states = [self.folder.trial_dir(e).state() for v in variants for e in v.runs + v.trials]
        return "crashed" in states or not all(variant.runs for variant in variants)

    def _save(self) -> None:
        variants = list(self._entries.values())
        self.folder.save(Index(variants, self._earlier.format_1_versions, self._metrics))

    def _tuned_jobs(self, variant: Variant) -> list[Job]:
        entries = self._entries[variant.name]
        tuned = self._entries[at_rung(variant.plain_name, variant.tuned_at or variant.rung.name)]
        metric = tuned.tuning_metric
        trials = [(self.folder.trial_dir(trial), trial.choice) for trial in tuned.trials]
        finished = [trial for trial, _ in trials if trial.state() == "finished"]
        if unscored := sum(trial.score(metric) is None for trial in finished):
            entries.notes.append(
                f"{unscored} of its trials ended without {metric}, and do not count. "
                "If they are older than that metric, give the study a new name."
            )
        best = tuning.best_choice(trials, metric, tuning.loss_metric(variant.space))
        if best is None:
            entries.notes.append(
                f"no trial {'has a score' if unscored else 'finished'}, so it was not run."
            )
            return []
        if not variant.tuned_at:
            entries.notes += tuning.edge_warnings(variant.space, best)
        log_progress(f"{variant.name}: chose {label(best)}")
        return self._seed_jobs(variant, best)

    def _seed_jobs(self, variant: Variant, choice: Settings) -> list[Job]:
        runs = [self._entry(variant, choice, seed) for seed in self._study.seeds]
        self._entries[variant.name].runs = runs
        return [self._job(variant, entry) for entry in runs]

    def _trial_job(self, variant: Variant, choice: Settings) -> Job:
        entries, entry = self._entries[variant.name], self._entry(variant, choice, TUNING_SEED)
        if entry.path not in [trial.path for trial in entries.trials]:
            if choice not in (at_start := self._choices[variant.name]):
                # A search has only now drawn it, and would take an edited file for granted.
                for other, checked in zip(at_start, self._checked[variant.name], strict=True):
                    if all(value in (at_start[0][k], choice[k]) for k, value in other.items()):
                        require_unchanged(checked.settings, checked.experiment)
            entries.trials.append(entry)
            self._save()
        return self._job(variant, entry)

    def _reuse_trials(self, variant: Variant) -> list[Settings]:
        """Take up the earlier trials of the variant as it is now, and return their choices."""
        searcher, trials = self._searchers[variant.name], self._entries[variant.name].trials
        earlier = [old for other in self._earlier.variants for old in other.trials]
        for old in {old.path: old for old in earlier if searcher.can_draw(old.choice)}.values():
            with suppress(UserError):  # The edited variant may not take that choice.
                if (entry := self._entry(variant, old.choice, TUNING_SEED)).path == old.path:
                    trials.append(entry)
        return [trial.choice for trial in trials]

    def _entry(self, variant: Variant, choice: Settings, seed: int) -> Entry:
        checked = self._checker.get(variant, choice)
        title = f"{variant.name} {label(choice)}" if seed == TUNING_SEED else variant.name
        path = self.folder.trial_path(self._version_folder(variant, checked), title, seed)
        expected = RunFacts(experiment_id=identity(checked.experiment))
        return Entry(seed, path, expected.to_tags(), choice)

    def _version_folder(self, variant: Variant, checked: CheckedVariant) -> str:
        # Variants with equal settings still get runs of their own.
        owners = self._owners.setdefault(checked.version, [])
        if variant.name not in owners:
            owners.append(variant.name)
        copy = owners.index(variant.name)
        version = f"{checked.version}-{copy + 1}" if copy else checked.version
        keys = {key for first, *_ in self._checked.values() for key in first.own_keys}
        old_folders = self._earlier.format_1_versions
        return version_folder(self.folder.path, old_folders, version, checked, keys)

    def _job(self, variant: Variant, entry: Entry) -> Job:
        checked = self._checker.get(variant, entry.choice)
        self._stage_ends.update(checked.training.timeline.ends)
        trunks = checked.trunks(entry.seed, self._stage_ends)
        trial_dir, is_tuning = self.folder.trial_dir(entry), entry.seed == TUNING_SEED
        facts = RunFacts(
            ranked_by=next(iter(self._metrics), None),
            study=self._study.name,
            study_run=self._parent_id,
            study_variant=variant.plain_name,
            study_rung=variant.rung.name or None,
            study_version=Path(entry.path).parent.name,
            study_stage="tuning" if is_tuning else "comparison",
            study_trunks=trunks.kept,
            code=checked.experiment.facts.code,  # So that `fit` keeps a stored run's hashes too.
        )
        own = {
            "name": trial_dir.path.name,
            "seed_everything": entry.seed,
            "trainer.default_root_dir": str(trial_dir.path.parent),
            "tags": facts.to_tags(),
        }
        # A job sees only the devices that it is given, numbered from 0.
        takes_all = str(checked.resolved["trainer.devices"]) in ("auto", "-1")
        shares_out = checked.devices > 1 or self._runner.jobs > 1
        if self._runner.is_detached or (takes_all and shares_out):
            own["trainer.devices"] = checked.devices
        return Job(
            f"{variant.name}, " + (label(entry.choice) if is_tuning else f"seed {entry.seed}"),
            merge([checked.settings, own]),
            # Without secrets or users' objects, since a job is pickled.
            Experiment(checked.experiment.stored_settings, checked.experiment.facts),
            trial_dir,
            checked.training.steps,
            trunks,
            checked.devices,
            checked.nodes,
        )


def _in_order(tasks: Iterable[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: task.job.trunks.priority)
