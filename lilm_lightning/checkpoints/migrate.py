"""The versions of the stored formats, and bringing a checkpoint of format 1 up to date.

`upgrade_checkpoint` runs once, when a checkpoint is loaded, and the file stays as it is. The one
thing that it cannot add is the history, which is worked out from the corpus when a command needs
it. An export of format 1 needs no upgrade: it only lacks history.json, which is optional.
Format 2 differs from today's only in its history, which data/batches/migrate.py upgrades.
"""

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lilm_lightning.checkpoints import retention
from lilm_lightning.data import History
from lilm_lightning.data.batches.prepared import CorpusChanged
from lilm_lightning.data.read.source import Source, named_sources
from lilm_lightning.data.tokens.migrate import MISREAD_HINT, read_as_format_1
from lilm_lightning.errors import UserError
from lilm_lightning.runs.facts import RunFacts
from lilm_lightning.runs.run_folder import RunFolder

if TYPE_CHECKING:
    from lilm_lightning.checkpoints.checkpoint import Checkpoint
    from lilm_lightning.data import LilmDataModule

CHECKPOINT_FORMAT = 3
EXPORT_FORMAT = 3

Sources = dict[str, list[Source]]


def upgrade_checkpoint(content: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """Give the content of a checkpoint in today's format, and refuse a newer format."""
    found = content["lilm"]["format"]
    if found > CHECKPOINT_FORMAT:
        raise UserError(
            f"The checkpoint has format {found}, and this release reads up to "
            f"{CHECKPOINT_FORMAT}.\nUpgrade lilm_lightning."
        )
    return _upgrade_format_1(content, path) if found == 1 else content


def require_readable_export(config: Mapping[str, Any], where: object) -> None:
    """Refuse an export whose config.json has a newer format than today's."""
    found = config.get("export_format")
    if isinstance(found, int) and found > EXPORT_FORMAT:
        raise UserError(
            f"{where} is an export of format {found}, and this release reads up to "
            f"{EXPORT_FORMAT}.\nUpgrade lilm_lightning."
        )


def _upgrade_format_1(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    run = RunFolder.owning(path)
    lr = run.metrics.curve("train/lr").get(content["global_step"]) if run else None
    upgraded = {**content, "lilm": content["lilm"] | {"format": 2, "lr": lr}}
    if experiment := content.get("experiment"):
        facts = RunFacts(fingerprints=experiment.get("fingerprints", {}))
        upgraded["experiment"] = experiment | {"tags": facts.to_tags()}
    return upgraded


def pin_parents_of_format_1(run: RunFolder, root: Path) -> None:
    """Keep the checkpoints of a run that other runs started from, which format 1 did not mark."""
    info = run.info()
    if info.facts.experiment_id is not None:
        return
    for child in map(RunFolder.facts, RunFolder.under(root, "*/*")):
        if child.parent_run == info.id and child.command == "fit" and child.parent_checkpoint:
            retention.pin(run.path / "checkpoints" / Path(child.parent_checkpoint).name)


def history_of_format_1(checkpoint: "Checkpoint", data: "LilmDataModule") -> History:
    """Work out what a checkpoint has read, for a run that goes on with `data`.

    Format 1 read `step * batch_size` windows of the corpus that its settings name.
    """
    unknown, saved = History(checkpoint.step), _saved_sources(checkpoint)
    current = {split: list(data.sources(split).values()) for split in saved}
    if not current["train"]:
        return unknown
    if not checkpoint.run_id:  # A plain Trainer saved no settings.
        return _replay(checkpoint, current | data.hold_out_settings) or unknown

    moved = {split: _at_current_paths(saved[split], current[split]) for split in saved}
    needed = {source.path for sources in current.values() for source in sources}
    for sources in (moved, saved):
        if history := _replay_without_download(checkpoint, sources, needed):
            return history
    # Source's own equality would take a starred password for a difference.
    if list(map(repr, saved["train"])) == list(map(repr, current["train"])):
        data.prepared.corpus("train", data.source_names("train")[0])  # Its own error is better.
        raise CorpusChanged("train", current["train"][0], hint=MISREAD_HINT)
    warn_of_unknown_history(checkpoint.path, data)
    return unknown


def local_history_of_format_1(checkpoint: "Checkpoint") -> History | None:
    """Work out what a checkpoint has read, if its corpus is still on this machine."""
    if not checkpoint.run_id:
        return None
    return _replay_without_download(checkpoint, _saved_sources(checkpoint), needed=())


def warn_of_unknown_history(weights: object, data: "LilmDataModule") -> None:
    if data.holds_out:
        print(
            f"warning: {weights} does not say what it was trained on, so the hold-out may be text "
            "that it has read. If the corpus is not new to it, give data.val.",
            file=sys.stderr,
        )


def _saved_sources(checkpoint: "Checkpoint") -> Sources:
    saved = checkpoint.settings["data"]
    return {s: list(named_sources(saved.get(s), s).values()) for s in ("train", "val")}


def _at_current_paths(saved: list[Source], current: list[Source]) -> list[Source]:
    """Give each saved source the path of the current one, if nothing else differs.

    The same text may have moved, or come with the password that was not saved.
    """
    moved = list(saved)
    for index, (then, now) in enumerate(zip(saved, current, strict=False)):
        renamed = replace(now, name=then.name, weight=then.weight)
        if replace(renamed, path=then.path) == then:
            moved[index] = renamed
    return moved


def _replay_without_download(
    checkpoint: "Checkpoint", sources: Sources, needed: Collection[str]
) -> History | None:
    """Replay only corpora that are local, or that the command needs anyway."""
    listed = (source for split in sources.values() for source in split)
    with suppress(UserError):
        if all(source.path in needed or source.is_local for source in listed):
            return _replay(checkpoint, sources)
    return None


def _replay(checkpoint: "Checkpoint", changes: Mapping[str, Any]) -> History | None:
    """Compute the history from the saved settings, or None if they now give other tokens."""
    from lilm_lightning.data import LilmDataModule  # Loading a checkpoint needs no Lightning.

    settings = {**checkpoint.settings["data"], **changes}
    old = LilmDataModule(**{key: value for key, value in settings.items() if key != "test"})
    old.use_tokenizer(checkpoint.tokenizer)
    old.seed = checkpoint.settings.get("seed_everything")
    read_as_format_1(old.prepared)
    old.prepare("fit")
    saved = checkpoint.facts.fingerprints.get("train")
    if saved and list(saved.values()) != list(old.fingerprints()["train"].values()):
        return None
    return old.history_at(checkpoint.step)
