"""Telling a data module what a model has read, also where format 1 did not record it."""

import json
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from lilm_lightning.checkpoints.checkpoint import Checkpoint
from lilm_lightning.checkpoints.weights import Weights
from lilm_lightning.data import History, LilmDataModule
from lilm_lightning.data.batches.prepared import CorpusChanged
from lilm_lightning.data.read.source import Source, named_sources
from lilm_lightning.errors import UserError

Sources = dict[str, list[Source]]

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
    if weights.checkpoint and not (history or weights.imported):
        try:
            history = _worked_out(weights.checkpoint, data)
        except CorpusChanged as error:
            if data.holds_out:
                raise UserError(
                    f"The corpus has changed since {weights.path} was saved, so no hold-out is "
                    "sure to be new to it.\nGive data.val, or restore the files."
                ) from error
    elif not history and data.holds_out:
        print(_UNKNOWN.format(weights), file=sys.stderr)
    data.go_on_from((history or History()).for_new_run())


def for_export(checkpoint: Checkpoint) -> bytes | None:
    """Hashes and counts, without the held-out text and without any path."""
    history = checkpoint.history
    if not history and checkpoint.run_id:
        history = _from_files(checkpoint, _saved_sources(checkpoint), at_hand=())
    return json.dumps(history.without_text().state()).encode() if history else None


def _worked_out(checkpoint: Checkpoint, data: LilmDataModule) -> History:
    """Format 1 read `step * batch_size` windows of the data that its settings name."""
    unknown, then = History(checkpoint.step), _saved_sources(checkpoint)
    now = {split: list(data.sources(split).values()) for split in then}
    if not now["train"]:
        return unknown
    if not checkpoint.run_id:  # A plain Trainer saved no settings.
        return _history(checkpoint, now | data.hold_out_settings) or unknown

    def as_it_is_now(source: Source, current: Source | None) -> Source:
        """The same text may have moved, or come with the password that was not saved."""
        alike = current and replace(current, name=source.name, weight=source.weight)
        return alike if alike and replace(alike, path=source.path) == source else source

    moved = {s: list(map(as_it_is_now, then[s], chain(now[s], repeat(None)))) for s in then}
    paths = {source.path for sources in now.values() for source in sources}
    if history := _from_files(checkpoint, moved, paths) or _from_files(checkpoint, then, paths):
        return history
    # Source's own equality would take a starred password for a difference.
    if list(map(repr, then["train"])) == list(map(repr, now["train"])):
        data.prepared.corpus("train", data.source_names("train")[0])  # Its own error is better.
        raise CorpusChanged("train", now["train"][0], is_format_1=True)
    if data.holds_out:
        print(_UNKNOWN.format(checkpoint.path), file=sys.stderr)
    return unknown


def _saved_sources(checkpoint: Checkpoint) -> Sources:
    saved = checkpoint.settings["data"]
    return {s: list(named_sources(saved.get(s), s).values()) for s in ("train", "val")}


def _from_files(
    checkpoint: Checkpoint, sources: Sources, at_hand: Collection[str]
) -> History | None:
    """A corpus that is neither local nor needed anyway is not worth a download."""
    paths = (source.path for split in sources.values() for source in split)
    with suppress(UserError):
        if all(path in at_hand or _is_local(path) for path in paths):
            return _history(checkpoint, sources)
    return None


def _is_local(path: str) -> bool:
    first = Path(path).expanduser().parts[:1]
    return "://" not in path and (len(Path(path).parts) != 2 or Path(*first).exists())


def _history(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> History | None:
    """None if these settings no longer give the tokens that they gave."""
    settings = {**checkpoint.settings["data"], **changes}
    old = LilmDataModule(**{key: value for key, value in settings.items() if key != "test"})
    old.use_tokenizer(checkpoint.tokenizer)
    old.seed = checkpoint.settings.get("seed_everything")
    old.prepared.is_format_1 = True
    old.prepare("fit")
    saved = json.loads(checkpoint.tags.get("data.train.fingerprint", "{}"))
    if saved and list(saved.values()) != list(old.fingerprints()["train"].values()):
        return None
    return old.history_at(checkpoint.step)
