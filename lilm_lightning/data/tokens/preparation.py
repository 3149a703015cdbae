"""From a source to a corpus, by way of the cache."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lilm_lightning.data import token_cache
from lilm_lightning.data.read.files import DataFile, describe_file, suffixes
from lilm_lightning.data.read.listing import list_files
from lilm_lightning.data.read.remote import UnreachableError
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.binary import describe_binary
from lilm_lightning.data.tokens.corpus import Corpus
from lilm_lightning.data.tokens.shard_writer import Shard, ShardWriter, source_key
from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import is_redacted

# The formats for which an option means something.
_OPTION_FORMATS = {
    "column": {"jsonl", "json", "csv", "parquet", "arrow"},
    "encoding": {"text", "jsonl", "json", "csv"},
    "separator": {"text", "jsonl", "json", "csv", "parquet", "arrow"},
    "dtype": {"bin"},
}


@contextmanager
def writing_cache() -> Iterator[None]:
    """Readers report their own faults, so a system error that gets this far is the cache's."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot use the token cache in {token_cache.cache_root()} ({error}). "
            "Free some space, or set LILM_CACHE to another folder. Finished shards are kept."
        ) from None


def checked_files(source: Source, role: str) -> list[DataFile]:
    if is_redacted(source.path):
        raise UserError(
            f"{source.shown}: the secret parts of a URL are never saved, and the token cache "
            f"cannot stand in for this one. Give the whole URL again, as in --data.{role} URL."
        )
    files = list_files(source, role)
    formats = {file.format for file in files}
    for option, wanted in _OPTION_FORMATS.items():
        if getattr(source, option) is not None and not formats & wanted:
            raise UserError(
                f"{source.shown}: `{option}` does not apply to {' or '.join(sorted(formats))} "
                "files. Remove it, or set `format` if their extension misleads."
            )
    return files


def token_files(files: list[DataFile]) -> list[DataFile]:
    """The flat files of token ids, if that is what the source consists of."""
    files = [file for file in files if suffixes(file.path)[0] != ".idx" and file.size != 0]
    tokens = [file for file in files if file.format in ("bin", "npy")]
    if tokens and (other := next((f for f in files if f.format not in ("bin", "npy")), None)):
        raise UserError(
            f"One source holds both tokens ({tokens[0]}) and other files ({other}). "
            "Choose with a glob, such as folder/*.bin."
        )
    return tokens


def prepare_corpus(
    name: str, source: Source, role: str, tokenizer: Tokenizer, expected: str | None = None
) -> Corpus:
    """`expected` is a fingerprint, which picks the cached tokens of a URL that cannot be asked."""
    root = token_cache.cache_root()

    def url_key(url: str) -> str:
        return source_key([describe_file(url, source, None, "")], source, tokenizer)

    def usable(paths: Iterable[Path]) -> dict[str, Corpus]:
        records = filter(None, map(token_cache.read_record, paths))
        corpora = (Corpus(record, root, tokenizer) for record in records)
        return {corpus.fingerprint: corpus for corpus in corpora if corpus.is_whole()}

    last_seen = root / "remote" / f"{url_key(source.path)}.json"
    # Saved settings know a URL only in its redacted form, which several URLs may share.
    all_seen = root / "remote" / url_key(source.shown)
    if is_redacted(source.path):
        found = usable([last_seen, *all_seen.glob("*.json")])
        if expected in found or (expected is None and len(found) == 1):
            return found[expected or min(found)]
    try:
        files = checked_files(source, role)
    except UnreachableError:
        if not (found := usable([all_seen / f"{expected}.json"]) or usable([last_seen])):
            raise
        print(f"{source.shown} does not answer. Using its cached tokens.", file=sys.stderr)
        return found.popitem()[1]
    stem = f"corpora/{source_key(files, source, tokenizer)}"

    def make() -> dict[str, Any]:
        if tokens := token_files(files):
            return describe_binary(tokens, source, tokenizer, stem)
        return ShardWriter(name, files, source, tokenizer).write_all(stem)

    record = token_cache.cached(
        root / f"{stem}.json", make, lambda found: Corpus(found, root, tokenizer).is_whole()
    )
    if "://" in source.path:
        for path in last_seen, all_seen / f"{record['fingerprint']}.json":
            token_cache.cached(path, lambda: record, lambda found: found == record)
    return Corpus(record, root, tokenizer, (file.identity for file in files))


def prepare_share(
    name: str, source: Source, role: str, tokenizer: Tokenizer, part: tuple[int, int]
) -> list[Shard]:
    files = checked_files(source, role)
    if token_files(files):
        return []
    return ShardWriter(name, files, source, tokenizer).write_share(*part)
