"""How much training text there is, without downloading it or waiting long for a tokenizer."""

import sys

from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.data.read.files import list_files
from lilm_lightning.errors import UserError

_QUICK_BYTES = 100e6


def is_quick_to_prepare(data: LilmDataModule) -> bool:
    train = {name: s for stage in data.timeline.stages for name, s in stage.train.items()}
    sources = [*train.values(), *data.sources("val").values()]
    if not sources or not all(source.is_local for source in sources):
        return False
    try:
        files = [file for source in sources for file in list_files(source, "train")]
    except UserError as error:  # No reason to stop: the data may be on the cluster alone.
        print(f"warning: {str(error).splitlines()[0]}", file=sys.stderr)
        return False
    return sum(file.size or 0 for file in files if file.format not in ("bin", "npy")) < _QUICK_BYTES


def shares(stage: Stage, data: LilmDataModule | None) -> dict[str, float | None]:
    """Each source's share of a stage. Without `data`, each is taken to reach its max_tokens."""
    sizes = [source.max_tokens or 0 for source in stage.train.values()]
    if data:
        sizes = [windows for _, windows in data.prepared.windows(stage).values()]
    weights = dict(zip(stage.train, stage.weights(sizes), strict=True))
    if not all(weights.values()):
        return dict.fromkeys(weights, 1.0 if len(weights) == 1 else None)
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def epochs_from_caps(stage: Stage, tokens: int) -> dict[str, float | None]:
    """Each source's epochs if it reaches its max_tokens, or None where a size is unknown."""
    return {
        name: tokens * share / cap if share and (cap := stage.train[name].max_tokens) else None
        for name, share in shares(stage, None).items()
    }
