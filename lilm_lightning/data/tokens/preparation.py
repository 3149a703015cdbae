"""Turn a source into a `Corpus`, by way of the token cache.

An entry is keyed by the files' stamps, the source's options and the tokenizer, so any change makes
a new one. What a URL gave is also kept under the URL, for when its server is down or its password
is not at hand.
"""

import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

from lilm_lightning.data import token_cache
from lilm_lightning.data.read.files import DataFile, describe_file, list_files
from lilm_lightning.data.read.remote import UnreachableError
from lilm_lightning.data.read.source import Source, suffixes
from lilm_lightning.data.read.tables import TABLE_READERS
from lilm_lightning.data.token_cache import cache_root, cached, digest, read_record, writing_cache
from lilm_lightning.data.tokens import migrate
from lilm_lightning.data.tokens.binary import copy_in_cache, describe_binary
from lilm_lightning.data.tokens.chunks import Reader
from lilm_lightning.data.tokens.corpus import Corpus
from lilm_lightning.data.tokens.shard_writer import Shard, ShardWriter, source_key
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, Tokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import is_redacted

_MOST_LOST_SHARE = 0.1
_BYTES = ByteTokenizer()


def prepare_corpus(
    name: str,
    source: Source,
    role: str,
    tokenizer: Tokenizer,
    expected: str | None = None,
    notes: list[str] | None = None,
    reader_class: type[Reader] = Reader,
) -> Corpus:
    """Tokenize a source unless it is cached, and open its tokens.

    `expected` is the fingerprint that the source had in the run that goes on. Those tokens are
    returned if they can still be had, and otherwise today's. Warnings are added to `notes`.
    """
    prepare = partial(_prepare, name, tokenizer, expected)
    reader = reader_class(source, role)
    with writing_cache():
        if expected is None:
            return prepare(reader)
        return migrate.prepare_as_before(prepare, reader, expected, notes)


def prepare_share(
    name: str, source: Source, role: str, tokenizer: Tokenizer, part: tuple[int, int]
) -> list[Shard]:
    """Tokenize one job's share of a source, where `part` is (index, count)."""
    reader = Reader(source, role)
    with writing_cache():
        files = reader.files()
        if token_files(files):
            return []
        reader.require_separator(files)
        writer = ShardWriter(name, files, reader, _tokenizer_for(reader, tokenizer))
        shards = writer.write_share(*part)
        _require_unchanged(writer)
    return shards


def holds_conversations(source: Source, role: str, reader_class: type[Reader] = Reader) -> bool:
    """Say whether a source needs a chat template. Its `form` or its first record tells."""
    if source.form:
        return source.form != "text"
    reader = reader_class(source, role)
    if "://" not in source.path:
        return _are_conversations(list_files(source, role), reader)
    record = cache_root() / "forms" / f"{digest(source.shown, source.column, source.format)}.json"
    try:
        files = list_files(source, role)
    except UnreachableError:
        return bool(read_record(record))  # Cached tokens without such a record are plain text.
    found = _are_conversations(files, reader)
    with writing_cache():
        return bool(cached(record, lambda: found, lambda stored: stored == found))


def token_files(files: list[DataFile]) -> list[DataFile]:
    """Return the flat files of token ids, if that is what the source consists of."""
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


def _are_conversations(files: list[DataFile], reader: Reader) -> bool:
    if not any(file.format in TABLE_READERS for file in files):
        return False
    # Kept, since a data set on the Hub needs no network once it is prepared.
    record = cache_root() / "forms" / f"{source_key(files, reader, _BYTES)}.json"
    with writing_cache():
        return bool(cached(record, partial(reader.starts_with_conversation, files), lambda _: True))


def _tokenizer_for(reader: Reader, tokenizer: Tokenizer) -> Tokenizer:
    """Drop the chat template for plain text, whose cached tokens then serve under any template."""
    if tokenizer.chat is None or holds_conversations(reader.source, reader.role, type(reader)):
        return tokenizer
    return tokenizer.with_chat(None)


def _prepare(name: str, tokenizer: Tokenizer, expected: str | None, reader: Reader) -> Corpus:
    tokenizer = _tokenizer_for(reader, tokenizer)
    if "://" in reader.source.path:
        corpus = _from_url(name, reader, tokenizer, expected)
    else:
        corpus, _ = _from_files(name, reader, tokenizer, reader.files())
    corpus.origin = reader.source, reader.role
    if reader.source.train_on and not corpus.is_templated:
        raise UserError(f"{reader.source.shown}: `train_on` applies only to messages. Remove it.")
    if corpus.lost_share > _MOST_LOST_SHARE:
        raise UserError(
            f"{_loss(corpus, reader.source)}. Set data.tokenizer to one that covers this text, "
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
    name: str, reader: Reader, tokenizer: Tokenizer, files: list[DataFile]
) -> tuple[Corpus, dict[str, Any]]:
    """Return the corpus of these files, and its record in the cache."""
    root = cache_root()
    stem = f"corpora/{digest(source_key(files, reader, tokenizer), reader.version)}"

    def make() -> dict[str, Any]:
        if not token_cache.may_tokenize.get():
            raise token_cache.NotTokenized
        writer = ShardWriter(name, files, reader, tokenizer)
        if tokens := token_files(files):
            record = describe_binary(tokens, reader.source, tokenizer, stem)
        else:
            reader.require_separator(files)
            record = writer.write_all(stem)
        _require_unchanged(writer)
        return record

    record = cached(root / f"{stem}.json", make, lambda r: Corpus(r, root, tokenizer).is_whole())
    corpus = Corpus(record, root, tokenizer, (file.identity for file in files))
    if not corpus.is_faithful and corpus.lost_share <= _MOST_LOST_SHARE:
        result = "Bits per byte would be too low, and is left out."
        print(f"warning: {_loss(corpus, reader.source)}. {result}", file=sys.stderr)
    return corpus, record


def _from_url(name: str, reader: Reader, tokenizer: Tokenizer, expected: str | None) -> Corpus:
    """Prepare a URL, or open what it gave before if it cannot be had."""
    root, source = cache_root(), reader.source

    def key(url: str) -> str:
        return source_key([describe_file(url, source, None, "")], reader, tokenizer)

    def whole(*paths: Path) -> dict[str, Corpus]:
        records = filter(None, map(read_record, paths))
        corpora = (Corpus(record, root, tokenizer) for record in records)
        return {corpus.fingerprint: corpus for corpus in corpora if corpus.is_whole()}

    # Saved settings know a URL only in its redacted form, which several URLs may share.
    folder = root / "remote" / key(source.shown)
    last_seen = folder / f"{key(source.path)}.last"
    try:
        files = reader.files()
    except UnreachableError:
        unversioned = whole(root / "remote" / f"{key(source.path)}.json")
        earlier = {k: c for k, c in unversioned.items() if migrate.can_reuse_url(c, source)}
        if is_redacted(source.path):
            found = earlier | whole(*folder.glob("*.json"))
            if expected in found or (expected is None and len(found) == 1):
                return found[expected or min(found)]
        elif found := whole(folder / f"{expected}.json") or whole(last_seen) or earlier:
            note = f"warning: {source.shown} cannot be fetched. Using its cached tokens."
            print(note, file=sys.stderr)
            return found.popitem()[1]
        raise
    corpus, record = _from_files(name, reader, tokenizer, files)
    for path in last_seen, folder / f"{corpus.fingerprint}.json":
        cached(path, lambda: record, lambda stored: stored == record)
    return corpus


def _require_unchanged(writer: ShardWriter) -> None:
    """Discard the shards of any file that was written to while it was read, and refuse it."""
    now = set(writer.reader.files())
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
