"""From a source to a corpus, by way of the cache."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lilm_lightning.data import token_cache
from lilm_lightning.data.read.files import DataFile, describe_file, suffixes
from lilm_lightning.data.read.listing import list_files
from lilm_lightning.data.read.outages import UnreachableError
from lilm_lightning.data.read.records import READERS
from lilm_lightning.data.read.source import Source
from lilm_lightning.data.tokens.binary import copy_in_cache, describe_binary
from lilm_lightning.data.tokens.chunks import require_separator, starts_with_conversation
from lilm_lightning.data.tokens.corpus import Corpus
from lilm_lightning.data.tokens.earlier_entries import READERS_VERSION, may_serve_unchecked
from lilm_lightning.data.tokens.shard_writer import Shard, ShardWriter, source_key
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import is_redacted

# The formats for which an option means something.
_OPTION_FORMATS = {
    "column": {"jsonl", "json", "csv", "tsv", "parquet", "arrow"},
    "form": {"jsonl", "json", "csv", "tsv", "parquet", "arrow"},
    "encoding": {"text", "jsonl", "json", "csv", "tsv"},
    "separator": {"text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"},
    "dtype": {"bin"},
}
_MOST_LOST_SHARE = 0.1
_BYTES = ByteTokenizer()


@contextmanager
def writing_cache() -> Iterator[None]:
    """Readers report their own faults, so a system error that gets this far is the cache's."""
    try:
        yield
    except (OSError, UserError) as failure:
        error = failure if isinstance(failure, OSError) else failure.__cause__
        if not isinstance(error, OSError):
            raise
        raise UserError(
            f"Cannot use the token cache in {token_cache.cache_root()} ({error}). "
            "Free some space, or set LILM_CACHE to another folder. Finished shards are kept."
        ) from None


def checked_files(source: Source, role: str, wait: bool = True) -> list[DataFile]:
    if is_redacted(source.path):
        raise UserError(
            f"{source.shown}: the secret parts of a URL are never saved, and the token cache "
            f"cannot stand in for this one. Give the whole URL again, as in --data.{role} URL."
        )
    files = list_files(source, role, wait)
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
    indexed = {file.path[:-4] for file in files if suffixes(file.path)[0] == ".idx"}
    files = [file for file in files if suffixes(file.path)[0] != ".idx"]
    # An empty file holds nothing, unless its index says that it should.
    files = [file for file in files if file.size != 0 or file.path[:-4] in indexed]
    tokens = [file for file in files if file.format in ("bin", "npy")]
    if tokens and (other := next((f for f in files if f.format not in ("bin", "npy")), None)):
        raise UserError(
            f"One source holds both tokens ({tokens[0]}) and other files ({other}). "
            "Choose with a glob, such as folder/*.bin."
        )
    return tokens


def holds_conversations(source: Source, role: str) -> bool:
    """Whether a source needs a chat template. Its first record tells."""
    if source.form:
        return source.form != "text"
    if "://" not in source.path:
        return _are_conversations(checked_files(source, role), source)
    # Remembered, for when its server is down or its secret is not at hand.
    key = token_cache.digest(source.shown, source.column, source.format)
    record = token_cache.cache_root() / "forms" / f"{key}.json"
    known = token_cache.read_record(record)
    if is_redacted(source.path):
        return bool(known)
    # A cache from before such records may still stand in for the server, and then holds text.
    may_be_cached = known is not None or (token_cache.cache_root() / "remote").exists()
    try:
        files = checked_files(source, role, wait=not may_be_cached)
    except UnreachableError:
        if not may_be_cached:
            raise
        return bool(known)
    found = _are_conversations(files, source)
    with writing_cache():
        return bool(token_cache.cached(record, lambda: found, lambda stored: stored == found))


def _are_conversations(files: list[DataFile], source: Source) -> bool:
    if not any(file.format in READERS for file in files):
        return False
    record = token_cache.cache_root() / "forms" / f"{source_key(files, source, _BYTES)}.json"
    with writing_cache():
        find = partial(starts_with_conversation, files, source)
        return bool(token_cache.cached(record, find, lambda _: True))


def _for_source(tokenizer: Tokenizer, source: Source, role: str) -> Tokenizer:
    """Plain text is cached without regard to the template."""
    if tokenizer.chat is None or holds_conversations(source, role):
        return tokenizer
    return tokenizer.with_chat(None)


def prepare_corpus(
    name: str, source: Source, role: str, tokenizer: Tokenizer, expected: str | None = None
) -> Corpus:
    """`expected` is a fingerprint, which picks the cached tokens of a URL that cannot be asked."""
    tokenizer = _for_source(tokenizer, source, role)
    if "://" in source.path:
        corpus = _from_url(name, source, role, tokenizer, expected)
    else:
        corpus, _ = _from_files(name, source, role, tokenizer, checked_files(source, role))
    if corpus.lost_share > _MOST_LOST_SHARE:
        raise UserError(
            f"{_loss(corpus, source)}. Set data.tokenizer to one that covers this text, "
            "such as bpe:8192."
        )
    return corpus


def _loss(corpus: Corpus, source: Source) -> str:
    if not corpus.lost_share:
        return (
            f"{source.shown}: its tokens do not decode to the same text, as when a tokenizer "
            "lowercases or merges white space"
        )
    return (
        f"{source.shown}: the tokenizer drops {100 * corpus.lost_share:.3g}% of the text, "
        "or turns it into its unknown token"
    )


def _from_files(
    name: str, source: Source, role: str, tokenizer: Tokenizer, files: list[DataFile]
) -> tuple[Corpus, dict[str, Any]]:
    root = token_cache.cache_root()
    stem = f"corpora/{token_cache.digest(source_key(files, source, tokenizer), READERS_VERSION)}"

    def make() -> dict[str, Any]:
        writer = ShardWriter(name, files, source, tokenizer)
        if tokens := token_files(files):
            record = describe_binary(tokens, source, tokenizer, stem)
        else:
            require_separator(files, source)
            record = writer.write_all(stem)
        _require_unchanged(writer, role)
        return record

    record = token_cache.cached(
        root / f"{stem}.json", make, lambda found: Corpus(found, root, tokenizer).is_whole()
    )
    corpus = Corpus(record, root, tokenizer, (file.identity for file in files))
    if not corpus.is_faithful and corpus.lost_share <= _MOST_LOST_SHARE:
        result = "Bits per byte would be too low, and is left out."
        print(f"warning: {_loss(corpus, source)}. {result}", file=sys.stderr)
    return corpus, record


def _from_url(
    name: str, source: Source, role: str, tokenizer: Tokenizer, expected: str | None
) -> Corpus:
    """Remembers what the URL gave, for when its server is down or its secret is not at hand."""
    root = token_cache.cache_root()

    def key(url: str) -> str:
        return source_key([describe_file(url, source, None, "")], source, tokenizer)

    def whole(*paths: Path) -> dict[str, Corpus]:
        records = filter(None, map(token_cache.read_record, paths))
        corpora = (Corpus(record, root, tokenizer) for record in records)
        return {corpus.fingerprint: corpus for corpus in corpora if corpus.is_whole()}

    # Saved settings know a URL only in its redacted form, which several URLs may share.
    folder = root / "remote" / key(source.shown)
    last_seen = folder / f"{key(source.path)}.last"
    earlier = {
        fingerprint: corpus
        for fingerprint, corpus in whole(root / "remote" / f"{key(source.path)}.json").items()
        if may_serve_unchecked(corpus, source)
    }
    if is_redacted(source.path):
        found = earlier | whole(*folder.glob("*.json"))
        if expected in found or (expected is None and len(found) == 1):
            return found[expected or min(found)]
    found = whole(folder / f"{expected}.json") or whole(last_seen) or earlier
    try:
        files = checked_files(source, role, wait=not found)
    except UnreachableError:
        if not found:
            raise
        print(f"{source.shown} does not answer. Using its cached tokens.", file=sys.stderr)
        return found.popitem()[1]
    corpus, record = _from_files(name, source, role, tokenizer, files)
    for path in last_seen, folder / f"{corpus.fingerprint}.json":
        token_cache.cached(path, lambda: record, lambda stored: stored == record)
    return corpus


def _require_unchanged(writer: ShardWriter, role: str) -> None:
    """A file that was written to while it was read gave some of the old and some of the new."""
    now = set(list_files(writer.source, role))
    changed = [file for task in writer.tasks for file in task if file not in now]
    for task in writer.tasks:
        if not now.issuperset(task):
            shutil.rmtree(writer.root / writer.folder(task), ignore_errors=True)
    for file in changed:
        copy_in_cache(file).unlink(missing_ok=True)
    if changed:
        raise UserError(
            f"{changed[0]} changed while it was being read. Run the command again once nothing "
            "writes to it, or leave it out with a glob. The other files' shards are kept."
        )


def prepare_share(
    name: str, source: Source, role: str, tokenizer: Tokenizer, part: tuple[int, int]
) -> list[Shard]:
    files = checked_files(source, role)
    if token_files(files):
        return []
    require_separator(files, source)
    writer = ShardWriter(name, files, source, _for_source(tokenizer, source, role))
    shards = writer.write_share(*part)
    _require_unchanged(writer, role)
    return shards
