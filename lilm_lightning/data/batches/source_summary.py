"""What preparing a source, or one job's part of it, has given."""

from dataclasses import dataclass

from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.preparation import prepare_share
from lilm_lightning.data.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class SourceSummary:
    """What one source gives to one split. `tokens` counts end-of-text tokens too."""

    split: str
    name: str
    documents: int | None
    tokens: int
    text_bytes: int | None


def prepare_part(
    split: str, name: str, source: Source, tokenizer: Tokenizer, part: tuple[int, int]
) -> SourceSummary:
    shards = prepare_share(name, source, split, tokenizer, part)
    documents = sum(shard.documents for shard in shards)
    tokens = sum(shard.tokens for shard in shards)
    size = sum(shard.size for shard in shards if shard.kinds == ["text"])
    return SourceSummary(split, name, documents, tokens, size or None)
