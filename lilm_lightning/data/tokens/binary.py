"""Read in place the tokens that another trainer prepared: nanoGPT, llm.c, Megatron and NumPy."""

import math
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lilm_lightning.atomic import replacing
from lilm_lightning.data import token_cache
from lilm_lightning.data.read.files import DataFile
from lilm_lightning.data.read.remote import exists
from lilm_lightning.data.read.source import Source, without_query
from lilm_lightning.data.token_cache import progress_bar
from lilm_lightning.data.tokens.chunks import CHUNK_CHARS, hash_ids
from lilm_lightning.data.tokens.corpus import Index, TokenFile, TokenStream, save_index
from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError

#: A larger corpus is sampled, not read through, so that it opens at once.
MOST_SCANNED_TOKENS = 250_000_000
_SAMPLES, _SAMPLE_TOKENS = 256, 4096

_LLMC_HEADER_BYTES = 1024
_LLMC_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic number: version, type
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def describe_binary(
    files: list[DataFile], source: Source, tokenizer: Tokenizer, stem: str
) -> dict[str, Any]:
    """Make the cache record of a corpus of token files, and save its index as `stem`.index."""
    kept: list[TokenFile] = []
    room = source.max_tokens or math.inf
    for file in files:
        if room:
            layout = _layout(_on_disk(file), file, source, tokenizer)
            tokens, stamp = int(min(layout.tokens, room)), file.stamp if file.is_plain else ""
            kept.append(layout._replace(tokens=tokens, shown=str(file), stamp=stamp))
            room -= tokens
    if not (total := sum(file.tokens for file in kept)):
        raise UserError(f"{source.shown} holds no tokens.")
    scanned = total <= MOST_SCANNED_TOKENS
    stream = TokenStream(kept, tokenizer.vocab_size)
    if scanned:
        fingerprint, index = stream.fingerprint(), _documents(stream, tokenizer.eot_id)
    else:
        starts = [(total - _SAMPLE_TOKENS) * n // (_SAMPLES - 1) for n in range(_SAMPLES)]
        fingerprint = stream.fingerprint([(start, start + _SAMPLE_TOKENS) for start in starts])
        index = np.array([[total, total, 0, int(fingerprint[:15], 16)]])
    save_index(token_cache.cache_root() / f"{stem}.index", index)
    return {
        "files": kept,
        "indexes": [(f"{stem}.index", len(index), total, total)],
        "documents": len(index) if scanned else None,
        "is_text": False,
        "fingerprint": fingerprint,
    }


def _documents(stream: TokenStream, eot_id: int) -> Index:
    """Index the documents. Each starts at an end-of-text token that something else follows."""
    found, seen, last = [np.array([0, len(stream)])], 0, False
    for block in stream.blocks(0, len(stream)):
        is_eot = np.concatenate([[last], block == eot_id])
        found.append(np.flatnonzero(is_eot[:-1] & ~is_eot[1:]) + seen - 1)
        seen, last = seen + len(block), is_eot[-1]
    edges = np.unique(np.concatenate(found))
    index = np.zeros((len(edges) - 1, 4), np.int64)
    for row, (start, stop) in enumerate(pairwise(edges.tolist())):
        head = stream.read(start, min(stop, start + CHUNK_CHARS + 1))
        index[row] = stop - start, stop - start, 0, hash_ids(head[head != eot_id])
    return index


def copy_in_cache(file: DataFile) -> Path:
    name = token_cache.digest(file.identity, file.stamp)
    return token_cache.cache_root() / "copies" / f"{name}.bin"


def _on_disk(file: DataFile) -> Path:
    """Return the file's path, or that of a copy in the cache if it is remote or compressed."""
    if file.is_plain:
        return Path(file.path)
    copy = copy_in_cache(file)
    with token_cache.locked(copy):
        if not copy.is_file():
            name = without_query(file.path)
            if name.endswith(".bin"):
                url = f"{name.removesuffix('.bin')}.idx{file.path[len(name) :]}"
                if exists(url):
                    _copy(DataFile(url, "bin", None, "", True), copy.with_suffix(".idx"))
            _copy(file, copy)
    return copy


def _copy(file: DataFile, path: Path) -> None:
    with (
        replacing(path) as target,
        file.open() as stream,
        progress_bar(f"Copying {file}", None, "B") as progress,
    ):
        while block := stream.read(1 << 22):
            progress.update(target.write(block))


def _layout(path: Path, file: DataFile, source: Source, tokenizer: Tokenizer) -> TokenFile:
    """Find the type, the header's size and the number of tokens of a token file."""
    try:
        with path.open("rb") as stream:
            head = stream.read(_LLMC_HEADER_BYTES)
        file.check_head(head)
        size = path.stat().st_size
        if file.format == "npy" or head.startswith(np.lib.format.MAGIC_PREFIX):
            dtype, header, tokens = _numpy(path)
        elif index := next(filter(Path.is_file, map(path.with_suffix, (".idx", ".IDX"))), None):
            dtype, header, tokens = _megatron(index)
        elif int.from_bytes(head[:4], "little") in _LLMC_KINDS:
            dtype, header, tokens = _llmc(head)
        else:
            dtype, header = _raw_dtype(head, source, tokenizer), 0
            tokens = -(-size // np.dtype(dtype).itemsize)
    except (ValueError, OSError, struct.error) as error:
        raise UserError(f"{file}: {str(error).rstrip('.')}.") from None
    if source.dtype and np.dtype(dtype).name != source.dtype:
        raise UserError(f"{file} says itself that it holds {np.dtype(dtype).name}. Remove `dtype`.")
    if size != (expected := header + tokens * np.dtype(dtype).itemsize):
        raise UserError(
            f"{file} has {size} bytes, but {tokens} tokens of {np.dtype(dtype).name} need "
            f"{expected}. It is truncated or damaged: copy or download it again."
        )
    return TokenFile(str(path), dtype, header, tokens)


def _numpy(path: Path) -> tuple[str, int, int]:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"it is truncated or damaged, or no NumPy array ({error})") from None
    if array.dtype.kind not in "iu":
        raise ValueError(f"its values are {array.dtype}, not token ids. Save an array of integers")
    if not array.flags.c_contiguous:
        raise ValueError("it is stored by column. Save np.ascontiguousarray(tokens)")
    return array.dtype.str, array.offset, array.size


def _megatron(index: Path) -> tuple[str, int, int]:
    with index.open("rb") as stream:
        head = stream.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(head)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise ValueError("its .idx is not a Megatron index of token ids, version 1")
        if index.stat().st_size < len(head) + 12 * sequences + 8 * documents:
            raise ValueError("its .idx is truncated. Copy or download it again")
        dtype = _MEGATRON_TYPES[code]
        if not sequences:
            return dtype, 0, 0
        # Sequences lie end to end, so the last one's length and address give the total.
        stream.seek(len(head) + 4 * (sequences - 1))
        (length,) = struct.unpack("<i", stream.read(4))
        stream.seek(len(head) + 12 * sequences - 8)
        (address,) = struct.unpack("<q", stream.read(8))
    return dtype, 0, address // np.dtype(dtype).itemsize + length


def _llmc(head: bytes) -> tuple[str, int, int]:
    magic, version, tokens = struct.unpack_from("<iiI", head.ljust(12, b"\0"))
    known, dtype = _LLMC_KINDS[magic]
    if version != known:
        raise ValueError(f"an llm.c shard of version {version}, where only {known} is known")
    return dtype, _LLMC_HEADER_BYTES, tokens


def _raw_dtype(head: bytes, source: Source, tokenizer: Tokenizer) -> str:
    if source.dtype:
        return np.dtype(source.dtype).newbyteorder("<").str
    ids = np.frombuffer(head, "<u2", len(head) // 2)
    looks_wider = len(ids) >= 32 and ids[::2].any() and not ids[1::2].any()
    if looks_wider or tokenizer.dtype != "<u2":
        cause = "every other uint16 is 0" if looks_wider else "the vocabulary outgrows uint16"
        raise ValueError(f"it has no header, and {cause}. Set `dtype` to uint16 or uint32")
    return "<u2"
