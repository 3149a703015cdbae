"""How much training text there is, without downloading it or waiting long for a tokenizer."""

import sys
from pathlib import Path
from typing import Any

from lilm_lightning.data import Source
from lilm_lightning.data.read.listing import list_files
from lilm_lightning.data.read.source import named_sources
from lilm_lightning.errors import UserError

_QUICK_BYTES = 100e6


def is_quick_to_prepare(data: dict[str, Any]) -> bool:
    sources = [s for split in ("train", "val") for s in named_sources(data[split], split).values()]
    if not sources or not all(map(_is_here, sources)):
        return False
    try:
        files = [file for source in sources for file in list_files(source, "train")]
    except UserError as error:  # No reason to stop: the data may be on the cluster alone.
        print(f"warning: {str(error).splitlines()[0]}", file=sys.stderr)
        return False
    return sum(file.size or 0 for file in files if file.format not in ("bin", "npy")) < _QUICK_BYTES


def _is_here(source: Source) -> bool:
    # A Hub name is `owner/name`, where there is no folder `owner`.
    first, *rest = Path(source.path).expanduser().parts or ["."]
    return "://" not in source.path and (len(rest) != 1 or Path(first).exists())


def epochs_from_caps(data: dict[str, Any], tokens: int) -> dict[str, float | None]:
    """If each source reaches its max_tokens. None where a size that matters is unknown."""
    sources = named_sources(data["train"], "train")
    shares = [source.weight or source.max_tokens for source in sources.values()]
    total = sum(share for share in shares if share) if all(shares) else None
    return {
        name: tokens * share / total / source.max_tokens
        if share and total and source.max_tokens
        else None
        for (name, source), share in zip(sources.items(), shares, strict=True)
    }
