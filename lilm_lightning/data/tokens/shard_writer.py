"""Tokenize a source into shards, each of which is finished, kept and shared on its own.

Files are grouped into tasks, and a task's text is divided into shards. Both depend on the input
alone, so the tokens are the same whoever writes which shard, and in whatever order.
"""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from lilm_lightning.atomic import replacing
from lilm_lightning.data import token_cache
from lilm_lightning.data.read.files import DataFile
from lilm_lightning.data.read.messages import Conversation
from lilm_lightning.data.token_cache import progress_bar
from lilm_lightning.data.tokens import migrate
from lilm_lightning.data.tokens.chunks import Chunk, Reader
from lilm_lightning.data.tokens.corpus import (
    OFFSET,
    SIZE,
    TOKENS,
    Index,
    TokenFile,
    TokenStream,
    has_rows,
    load_index,
    save_index,
    sizes_before,
)
from lilm_lightning.data.tokens.hashes import Hashes, hash_conversations, hash_tokens
from lilm_lightning.data.tokens.tokenizer import Ids, Tokenizer
from lilm_lightning.errors import UserError

SHARD_BYTES = 32 << 20
_BATCH_BYTES = 1 << 20
# One batch is tokenized on every core while the next is read and the last is converted.
_BATCHES_IN_FLIGHT = 2
_TEMPLATED = ("conversations", "pairs", "prompts")
_KINDS = {"text": "text", "ids": "token ids"} | {kind: kind for kind in _TEMPLATED}


class Shard(NamedTuple):
    #: Relative to the cache, without the extension of its tokens, index or record.
    stem: str
    rows: int
    tokens: int
    size: int
    documents: int
    kinds: list[str]
    has_mask: bool = False
    lost_bytes: int = 0
    #: Whether some of its text does not come back from its tokens.
    is_altered: bool = False


class _Encoded(NamedTuple):
    ids: Ids
    hashes: Hashes
    kinds: set[str]
    loss_mask: NDArray[np.bool_]
    lost_bytes: int
    is_altered: bool


def source_key(files: list[DataFile], reader: Reader, tokenizer: Tokenizer) -> str:
    """Hash everything that could change the tokens of these files."""
    source = reader.source
    options = source.column, source.encoding, source.separator_text, source.max_tokens, source.dtype
    stamps = [(file.identity, file.format, file.stamp) for file in files]
    chat = [tokenizer.fingerprint, tokenizer.chat.state()] if tokenizer.chat else None
    check = None if tokenizer.is_lossless else "round trip"
    # These leave the usual keys as they were.
    newer = source.control_tokens, source.train_on, reader.cache_tag
    later = filter(None, (source.form, chat, check, *newer))
    return token_cache.digest(SHARD_BYTES, tokenizer.text_fingerprint, options, stamps, *later)


def batched_by_size(chunks: Iterable[Chunk], most: int) -> Iterator[Iterator[Chunk]]:
    """Group consecutive chunks into batches of about `most` in size."""
    number = filled = 0

    def run_of(chunk: Chunk) -> int:
        nonlocal number, filled
        if filled >= most:
            number, filled = number + 1, 0
        filled += chunk.size + 16  # so that tiny documents do not make a huge batch
        return number

    return (run for _, run in groupby(chunks, run_of))


def _tasks(files: list[DataFile]) -> list[list[DataFile]]:
    tasks: list[list[DataFile]] = []
    filled = SHARD_BYTES
    for file in files:
        size = SHARD_BYTES if file.size is None else file.size
        if filled + size > SHARD_BYTES or not tasks:
            tasks.append([])
            filled = 0
        tasks[-1].append(file)
        filled += size
    return tasks


class ShardWriter:
    def __init__(self, name: str, files: list[DataFile], reader: Reader, tokenizer: Tokenizer):
        self.name, self.reader, self.tokenizer = name, reader, tokenizer
        self.source = source = reader.source
        self.tasks = _tasks(files)
        self.root = token_cache.cache_root()
        self._budget = source.max_tokens or sys.maxsize
        # Where a cap cuts a shard depends on all the files before it.
        self._context = source.max_tokens and source_key(files, reader, tokenizer)
        known = all(file.is_plain and file.format != "parquet" for file in files)
        self._total_bytes = sum(file.size or 0 for file in files) if known else None

    def write_share(self, index: int, parts: int) -> list[Shard]:
        """Write this part's shards. Whatever the parts leave is written by `write_all`."""
        tasks = len(self.tasks)
        self._total_bytes = None
        if self.source.max_tokens:
            # Only the start is wanted, and nobody knows yet how far it reaches: take turns.
            turns = count()
            quota = -(-self.source.max_tokens // parts)
            return self._write(self.tasks, lambda: next(turns) % parts == index, quota)
        if parts <= tasks:
            return self._write(self.tasks[index::parts], lambda: True, sys.maxsize)
        place, task = divmod(index, tasks)
        sharers, turns = len(range(task, parts, tasks)), count()
        return self._write([self.tasks[task]], lambda: next(turns) % sharers == place, sys.maxsize)

    def write_all(self, stem: str) -> dict[str, Any]:
        """Write the missing shards, and return the corpus's record. It may keep `stem`.index."""
        shards = self._write(self.tasks, lambda: True, self._budget)
        kinds = {kind for shard in shards for kind in shard.kinds}
        if not kinds:
            raise UserError(f"{self.source.shown} holds no text: all its documents are empty.")
        if len(names := [name for kind, name in _KINDS.items() if kind in kinds]) > 1:
            raise UserError(
                f"{self.source.shown} holds both {' and '.join(names)}. "
                "Make them two sources, or choose with `column` or a glob."
            )
        (kind,) = kinds
        indexes = [f"{shard.stem}.index" for shard in shards]
        if (excess := sum(shard.tokens for shard in shards) - self._budget) > 0:
            indexes[-1] = f"{stem}.index"
            shards[-1] = self._shortened(shards[-1], excess, self.root / indexes[-1])
            if not shards[-1].rows:
                del shards[-1], indexes[-1]
            if not shards:
                raise UserError(f"{self.source.shown}: its first conversation exceeds max_tokens.")
        files = [self._token_file(shard) for shard in shards]
        stream = TokenStream(files, self.tokenizer.vocab_size)
        if not any(not file.has_mask or file.mask.read(0, file.tokens).any() for file in files):
            cause = "its labels leave" if kind == "ids" else "with no answers to score, it has"
            hint = "" if kind == "ids" else "\nFor prompts alone, set `form: prompts`."
            raise UserError(f"{self.source.shown}: {cause} no token to predict.{hint}")
        return {
            "files": [(f"{s.stem}.bin", *f[1:]) for s, f in zip(shards, files, strict=True)],
            "indexes": [
                (path, s.rows, s.tokens, s.size) for path, s in zip(indexes, shards, strict=True)
            ],
            "documents": sum(shard.documents for shard in shards),
            "is_text": kind == "text",
            "is_templated": kind in _TEMPLATED,
            "kind": kind,
            "lost_bytes": sum(shard.lost_bytes for shard in shards),
            "is_altered": any(shard.is_altered for shard in shards),
            "fingerprint": stream.fingerprint(),
        }

    def _write(
        self, tasks: list[list[DataFile]], is_mine: Callable[[], bool], quota: int
    ) -> list[Shard]:
        shards: list[Shard] = []
        cap = self.source.max_tokens
        total, unit = (quota, " tokens") if cap else (self._total_bytes, "B")
        with progress_bar(f"Tokenizing {self.name}", total, unit) as progress:
            tokens = 0
            for number, task in enumerate(tasks, 1):
                progress.set_postfix_str(f"input {number}/{len(tasks)}", refresh=False)
                with closing(self._shard_contents(task)) as contents:
                    for stem, chunks in contents:
                        if not is_mine():
                            continue
                        # A lone writer knows how much the earlier shards hold; a part does not.
                        room = self._budget - tokens if quota == self._budget else self._budget
                        shards.append(self._shard(stem, chunks, room, progress))
                        tokens += shards[-1].tokens
                        if tokens >= quota:
                            return shards
            progress.total = progress.n  # files hold markup as well as text
        return shards

    def folder(self, task: list[DataFile]) -> str:
        """Return the folder of a task's shards, relative to the cache."""
        key = source_key(task, self.reader, self.tokenizer), self._context
        for version in (3,), ():
            earlier = f"shards/{token_cache.digest(*key, *version)}"
            first, reading = self._finished(f"{earlier}/0"), (task, self.reader, self.tokenizer)
            if first and migrate.can_reuse_shards(first.kinds, bool(version), *reading):
                return earlier
        return f"shards/{token_cache.digest(*key, self.reader.version)}"

    def _shard_contents(
        self, task: list[DataFile]
    ) -> Generator[tuple[str, Iterator[Chunk]], None, None]:
        """Yield each shard's name and chunks. Files are read only as far as is asked for."""
        folder = self.folder(task)
        end = self.root / folder / "count.json"
        total, finished = token_cache.read_record(end), 0
        while finished != total and self._finished(f"{folder}/{finished}"):
            yield f"{folder}/{finished}", iter(())
            finished += 1
        if finished == total:
            return
        total = 0
        with closing(self.reader.chunks(task, self.tokenizer)) as chunks:
            for total, run in enumerate(batched_by_size(chunks, SHARD_BYTES), 1):
                if total > finished:
                    yield f"{folder}/{total - 1}", run
        token_cache.cached(end, lambda: total, lambda recorded: recorded == total)

    def _token_file(self, shard: Shard) -> TokenFile:
        path = self.root / f"{shard.stem}.bin"
        return TokenFile(str(path), self.tokenizer.dtype, 0, shard.tokens, has_mask=shard.has_mask)

    def _finished(self, stem: str) -> Shard | None:
        if record := token_cache.read_record(self.root / f"{stem}.json"):
            shard = Shard(*record)
            index = self.root / f"{stem}.index"
            if self._token_file(shard).is_whole() and has_rows(index, shard.rows):
                return shard
        return None

    def _shard(self, stem: str, chunks: Iterator[Chunk], room: int, progress: "tqdm[Any]") -> Shard:
        def advance(tokens: int, size: int) -> None:
            progress.update(min(tokens, room) if self.source.max_tokens else size)

        record = self.root / f"{stem}.json"
        with token_cache.locked(record):
            if shard := self._finished(stem):
                advance(shard.tokens, shard.size)
                return shard
            record.unlink(missing_ok=True)
            parts, masks, kinds, tokens, lost, is_altered = [], [], set(), 0, 0, False
            with replacing(self.root / f"{stem}.bin") as file:
                for batch in self._encoded(chunks, min(_BATCH_BYTES, room)):
                    file.write(batch.ids.data)
                    parts.append(batch.hashes)
                    masks.append(batch.loss_mask)
                    kinds |= batch.kinds
                    lost += batch.lost_bytes
                    is_altered |= batch.is_altered
                    advance(len(batch.ids), int(batch.hashes.index[:, SIZE].sum()))
                    if (tokens := tokens + len(batch.ids)) >= room:
                        break
            has_mask = not all(mask.all() for mask in masks)
            shard = Shard(stem, 0, 0, 0, 0, sorted(kinds), has_mask, lost, is_altered)
            if shard.has_mask:
                with replacing(self.root / f"{stem}.mask") as file:
                    file.writelines(mask.data for mask in masks)
            hashes = Hashes.joined(parts)
            hashes.save(self.root / f"{stem}.hashes")
            shard = _indexed(shard, hashes.index, self.root / f"{stem}.index")
            # Last, since it is what marks the shard finished.
            token_cache.write_record(record, shard)
            return shard

    def _encoded(self, chunks: Iterator[Chunk], size: int) -> Iterator[_Encoded]:
        with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
            pending: deque[Future[_Encoded]] = deque()
            for batch in map(list, batched_by_size(chunks, size)):
                # A template runs in Python, where threads would only wait for each other.
                if isinstance(batch[0].content, Conversation) and not pending:
                    yield _encode(batch, self.tokenizer, self.reader)
                    continue
                pending.append(pool.submit(_encode, batch, self.tokenizer, self.reader))
                if len(pending) >= _BATCHES_IN_FLIGHT:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _shortened(self, shard: Shard, excess: int, path: Path) -> Shard:
        """Drop the last `excess` tokens of a shard, in an index of its own at `path`."""
        keep = shard.tokens - excess
        index = load_index(self.root / f"{shard.stem}.index")
        ends = index[:, TOKENS].cumsum()
        if shard.has_mask:  # half a conversation may lack the token that ends its answer
            if hashes := Hashes.load(self.root / f"{shard.stem}.hashes", index):
                hashes.only(ends <= keep).save(path.with_suffix(".hashes"))
            return _indexed(shard, index[ends <= keep], path)
        row = int(ends.searchsorted(keep))
        tokens, size = index[row, [TOKENS, SIZE]].tolist()
        start = int(ends[row]) - tokens
        stream = TokenStream([self._token_file(shard)], self.tokenizer.vocab_size)
        sizes = sizes_before(stream.read(start, start + tokens), size, self.tokenizer)
        index[row, TOKENS] = keep - start
        index[row, SIZE] = sizes[keep - start] if shard.kinds == ["text"] else keep - start
        lost = shard.lost_bytes * keep // shard.tokens
        return _indexed(shard._replace(lost_bytes=lost), index[: row + 1], path)


def _indexed(shard: Shard, index: Index, index_path: Path) -> Shard:
    save_index(index_path, index)
    tokens, size = index[:, [TOKENS, SIZE]].sum(axis=0).tolist()
    documents = int((index[:, OFFSET] == 0).sum())
    return shard._replace(rows=len(index), tokens=tokens, size=size, documents=documents)


def _encode(batch: list[Chunk], tokenizer: Tokenizer, reader: Reader) -> _Encoded:
    texts = [chunk.content for chunk in batch if isinstance(chunk.content, str)]
    contexts = [chunk.context for chunk in batch if isinstance(chunk.content, str)]
    text_ids = tokenizer.encode_continuations(texts, contexts)
    lost = 0 if tokenizer.covers_all_text else sum(map(tokenizer.lost_bytes, texts, text_ids))
    is_altered = not all(map(tokenizer.round_trips, texts, text_ids))
    encoded = iter(text_ids)
    eot = np.array([tokenizer.eot_id])
    parts: list[Ids] = []
    rows, masks, kinds = [], [], set()
    for content, size, offset, document, mask, _ in batch:
        if isinstance(content, Conversation):
            (ids, mask), *later = reader.encode(content, tokenizer)
            lost += 0 if tokenizer.covers_all_text else _lost_bytes(content, tokenizer)
            kinds.add(content.kind)
        else:
            ids, later = next(encoded) if isinstance(content, str) else content, []
            kinds.add("text" if isinstance(content, str) else "ids")
        parts += [ids] if offset else [eot, ids]
        rows.append((len(ids) + (not offset), size, offset, document))
        masks.append(mask)
        # A conversation's further sequences are chunks of no size at the end of its document.
        for ids, mask in later:
            parts += [eot, ids]
            rows.append((len(ids) + 1, 0, size, document))
            masks.append(mask)
    ids, index = np.concatenate(parts, dtype=tokenizer.dtype, casting="unsafe"), np.array(rows)
    loss_mask = np.ones(len(ids), bool)
    for mask, end in zip(masks, index[:, TOKENS].cumsum().tolist(), strict=True):
        if mask is not None:
            loss_mask[end - len(mask) - 1], loss_mask[end - len(mask) : end] = False, mask
    hashes = _hashes(batch, index, ids, loss_mask, tokenizer)
    return _Encoded(ids, hashes, kinds, loss_mask, lost, is_altered)


def _hashes(
    batch: list[Chunk], index: Index, ids: Ids, loss_mask: NDArray[np.bool_], tokenizer: Tokenizer
) -> Hashes:
    if said := {c.document: c.content for c in batch if isinstance(c.content, Conversation)}:
        return hash_conversations(index, said)
    is_target = None if loss_mask.all() else lambda start, stop: loss_mask[start:stop]
    return hash_tokens(index, 0, lambda start, stop: ids[start:stop], is_target, tokenizer)


def _lost_bytes(conversation: Conversation, tokenizer: Tokenizer) -> int:
    texts = list(conversation.texts())
    return sum(map(tokenizer.lost_bytes, texts, tokenizer.encode_batch(texts)))
