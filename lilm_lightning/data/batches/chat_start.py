"""Whether a run meets conversations, and from which step. That decides its tokenizer."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.preparation import holds_conversations
from lilm_lightning.errors import UserError


def first_chat_step(
    stages: Sequence[Stage], scored: Iterable[tuple[str, Source]], *, asks_servers: bool
) -> int | None:
    """The steps before the first conversation. `scored` has each split's sources."""
    sources = [(0, split, source) for split, source in scored]
    sources += [(s.start, "train", source) for s in stages for source in s.train.values()]
    for step, split, source in sources:
        # A source that cannot be read is reported by the command that needs it.
        with suppress(UserError, OSError):
            if (asks_servers or is_here(source)) and holds_conversations(source, split):
                return step
    return None


def is_here(source: Source) -> bool:
    # A Hub name is `owner/name`, where there is no folder `owner`.
    first, *rest = Path(source.path).expanduser().parts or ["."]
    return "://" not in source.path and (len(rest) != 1 or Path(first).exists())
