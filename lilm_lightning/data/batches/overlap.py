"""Find text that the user gave for evaluation inside the training data."""

import filecmp
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lilm_lightning.data.batches.selection import Selection
from lilm_lightning.data.batches.sketch import TrainedText, scored_blocks
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET, SIZE, Corpus
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact

# A copied file that is less of the evaluation text than this counts as a few documents.
_LARGE_FILE = 0.1
# Below this, what two texts share may be boilerplate.
_MANY_PASSAGES = 0.2


def check_overlap(
    what: str, text: Selection, train: Iterable[Corpus], trained: TrainedText, *, refuses: bool
) -> str | None:
    """Refuse a copy of training text, and return a warning for any less overlap."""
    corpus, train = text.corpus, list(train)
    inputs = {name for other in train for name in other.inputs}
    shared, total, share = _shared_documents(corpus, train)
    copy = _copied_file(corpus.inputs, inputs)
    is_same = any(corpus.fingerprint == other.fingerprint for other in train)
    if refuses and (copy or is_same or share >= 0.5):
        cause = (
            f"{redact(copy)} is part of both data.train and {what.partition(':')[0]}"
            if copy
            else f"{what} is a copy of training text: {shared:,} of its {total:,} documents"
        )
        raise UserError(f"{cause}. Move it, narrow data.train with a glob, or give other text.")
    passages = trained.share(scored_blocks(text), fewest=5) or 0
    if shared and passages < share + _MANY_PASSAGES:
        return (
            f"warning: {what} shares {shared:,} of its {total:,} documents ({share:.1%} of its "
            "text) with the training data."
        )
    if repeats := sum(trained.repeats(text)):
        return f"warning: {repeats:,} of the {total:,} conversations of {what} are trained on."
    if passages >= _MANY_PASSAGES:
        return f"warning: about {passages:.0%} of {what} is also in the model's training text."
    return None


def _shared_documents(corpus: Corpus, train: list[Corpus]) -> tuple[int, int, float]:
    """Count the shared documents and all documents, with the shared part of the text."""
    index = np.concatenate(list(corpus.indexes()))
    is_shared = np.zeros(len(index), np.bool_)
    for rows in (rows for other in train for rows in other.indexes()):
        is_shared |= np.isin(index[:, DOCUMENT], rows[:, DOCUMENT])
    firsts, sizes = index[:, OFFSET] == 0, index[:, SIZE]
    return int(is_shared[firsts].sum()), int(firsts.sum()), sizes[is_shared].sum() / sizes.sum()


def _copied_file(files: frozenset[str], train: set[str]) -> str | None:
    if both := files & train:
        return min(both)
    ours, theirs = (
        {name: Path(name).stat() for name in sorted(names) if Path(name).is_file()}
        for names in (files, train)
    )
    inodes = {(status.st_dev, status.st_ino) for status in theirs.values()}
    total = sum(status.st_size for status in ours.values())
    for name, status in ours.items():
        if (status.st_dev, status.st_ino) in inodes:
            return name
        if status.st_size >= _LARGE_FILE * total:
            alike = (other for other, known in theirs.items() if known.st_size == status.st_size)
            if any(filecmp.cmp(name, other, shallow=False) for other in alike):
                return name
    return None
