"""Telling a data module what a model has read, also where format 1 did not record it."""

import copy
import json
import sys
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.weights import Weights
from lilm_lightning.data import History, LilmDataModule
from lilm_lightning.data.batches.prepared import CorpusChanged
from lilm_lightning.data.read.source import named_sources
from lilm_lightning.errors import UserError

_UNKNOWN = (
    "warning: {} does not say what it was trained on, so the hold-out may be text that it has "
    "read. If the corpus is not new to it, give data.val."
)


def go_on_from(data: LilmDataModule, checkpoint: Checkpoint, *, scores_only: bool = False) -> None:
    """With `scores_only`, the training text is not needed, and is not looked for."""
    unknown = History(checkpoint.step) if scores_only else None
    data.go_on_from(checkpoint.history or unknown or _worked_out(checkpoint, data))


def start_from(data: LilmDataModule, weights: Weights, *, scores_only: bool = False) -> None:
    """For `init_from`, which counts steps anew but reads on."""
    history = weights.history() or (History() if scores_only else None)
    if weights.checkpoint and not history:
        try:
            history = _worked_out(weights.checkpoint, data)
        except CorpusChanged as error:
            if data.holds_out:
                raise UserError(
                    f"The corpus has changed since {weights.path} was saved, so no hold-out is "
                    "sure to be new to it.\nGive data.val, or restore the files."
                ) from error
    elif not history and data.holds_out:
        print(_UNKNOWN.format(weights.path), file=sys.stderr)
    data.go_on_from((history or History()).for_new_run())


def _worked_out(checkpoint: Checkpoint, data: LilmDataModule) -> History:
    """Format 1 read `step * batch_size` windows of the data that its settings name."""
    if not data.has_split("train"):
        return History(checkpoint.step)
    saved = checkpoint.settings["data"]
    then = {split: named_sources(saved.get(split), split) for split in ("train", "val")}
    now = {split: list(data.sources(split).values()) for split in then}
    if not checkpoint.run_id:  # A plain Trainer saved no settings.
        return _history(checkpoint, saved | now | data.hold_out_settings) or History(
            checkpoint.step
        )

    # The same text may have moved, or come with the password that was not saved.
    moved = copy.deepcopy(then)
    for split, sources in moved.items():
        for source, current in zip(sources.values(), now[split], strict=False):
            source.path = current.path
    for sources_by_split in moved, then:
        given = {split: list(sources.values()) for split, sources in sources_by_split.items()}
        paths = {source.path for sources in now.values() for source in sources}
        # A corpus that this run does not need is not worth a download.
        is_at_hand = all(s.path in paths or _is_local(s.path) for v in given.values() for s in v)
        try:
            if is_at_hand and (history := _history(checkpoint, saved | given)):
                return history
        except UserError:
            continue
    # Source's own equality would take a starred password for a difference.
    if list(map(repr, then["train"].values())) == list(map(repr, now["train"])):
        data.prepared.corpus("train", data.source_names("train")[0])  # Its own error is better.
        raise CorpusChanged("train", now["train"][0])
    if data.holds_out:
        print(_UNKNOWN.format(checkpoint.path), file=sys.stderr)
    return History(checkpoint.step)


def _is_local(path: str) -> bool:
    first = Path(path).expanduser().parts[:1]
    return "://" not in path and (len(Path(path).parts) != 2 or Path(*first).exists())


def _history(checkpoint: Checkpoint, settings: dict[str, Any]) -> History | None:
    """None if these settings no longer give the tokens that they gave."""
    old = LilmDataModule(**{key: value for key, value in settings.items() if key != "test"})
    old.use_tokenizer(checkpoint.tokenizer)
    old.seed = checkpoint.settings.get("seed_everything")
    old.prepared.refuses_copies = False
    old.prepare("fit")
    saved = json.loads(checkpoint.tags.get("data.train.fingerprint", "{}"))
    if saved and list(saved.values()) != list(old.fingerprints()["train"].values()):
        return None
    return old.history_at(checkpoint.step)
