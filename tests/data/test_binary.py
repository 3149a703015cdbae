"""Tokens that other trainers prepared."""

import gzip
import os
import random
import struct
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.tokens import binary
from lilm_lightning.errors import UserError
from tests.data.corpora import (
    EOT,
    as_documents,
    byte_stream,
    documents,
    scored,
    tokens_of,
    training_tokens,
    write,
)


def nanogpt(stem, ids):
    return write(f"{stem}.bin", np.array(ids, "<u2").tobytes())


def llmc(stem, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return write(f"{stem}.bin", header.tobytes() + np.array(ids, dtype).tobytes())


def megatron(stem, ids, dtype="<u2", code=8):
    lengths = np.array([len(part) for part in np.array_split(ids, 3)], "<i4")
    addresses = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    tables = lengths, addresses, np.arange(4, dtype="<i8")
    write(f"{stem}.idx", header + b"".join(table.tobytes() for table in tables))
    return write(f"{stem}.bin", np.array(ids, dtype).tobytes())


def npy(stem, ids, dtype="<i8"):
    Path(stem).parent.mkdir(exist_ok=True)
    np.save(f"{stem}.npy", np.array(ids, dtype))
    return f"{stem}.npy"


WRITERS = {
    "nanogpt": nanogpt,
    "llmc": llmc,
    "llmc-llama": lambda stem, ids: llmc(stem, ids, 20240801, 7, "<u4"),
    "megatron": megatron,
    "megatron-int32": lambda stem, ids: megatron(stem, ids, "<i4", 4),
    "npy": npy,
    "npy-big-endian": lambda stem, ids: npy(stem, ids, ">u2"),
}


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    files=st.lists(
        st.tuples(st.sampled_from(list(WRITERS)), st.lists(st.integers(1, EOT), min_size=2)),
        min_size=1,
        max_size=4,
    ),
    seq_len=st.integers(1, 9),
)
def test_any_files_read_back_as_their_ids(tmp_path_factory, files, seq_len):
    folder = tmp_path_factory.mktemp("tokens")
    for number, (kind, ids) in enumerate(files):
        WRITERS[kind](f"{folder}/{number}", ids)
    ids = [token for _, part in files for token in part]
    assert tokens_of(str(folder), seq_len=seq_len) == ([] if ids[0] == EOT else [EOT]) + ids


@pytest.mark.parametrize("kind", WRITERS)
def test_read_in_place_with_the_fingerprint_of_the_same_text(kind):
    texts = documents(50)
    data = LilmDataModule(test=WRITERS[kind]("a", byte_stream(texts)))
    (summary,) = data.prepare()
    assert (summary.documents, summary.text_bytes) == (50, None)
    assert not list(Path("cache").rglob("*.bin"))
    assert sum(b["text_bytes"] for b in data.eval_loader("test")) == len("".join(texts).encode())
    same = LilmDataModule(test=write("a.jsonl", texts))
    same.prepare()
    assert same.fingerprints() == data.fingerprints()


@pytest.mark.parametrize("kind", WRITERS)
def test_foreign_ids_and_truncated_files_are_refused(kind):
    ids = [5] * 100
    WRITERS[kind]("bad/a", ids)
    path = WRITERS[kind]("bad/b", [*ids[:37], 257, *ids])
    with pytest.raises(UserError, match=f"{path}, position 37: token id 257 is outside"):
        LilmDataModule(train="bad", seq_len=4).prepare()
    path = WRITERS[kind]("cut", ids)
    os.truncate(path, Path(path).stat().st_size - (1 if kind == "nanogpt" else 8))
    with pytest.raises(UserError, match=f"{path}.*truncated"):
        tokens_of(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: npy("a", [1, -1]), "position 1: token id -1"),
        (lambda: npy("a", [1, 2], "f4"), "float32, not token ids"),
        (lambda: npy("a", np.asfortranarray(np.ones((2, 3)))), "stored by column"),
        (lambda: write("a.npy", b"\1\0" * 9), "no NumPy array"),
        (lambda: llmc("a", [1, 2], version=2), "version 2"),
        (lambda: write("a.idx", "other") and nanogpt("a", [1]), "not a Megatron index"),
        (lambda: write("a.bin", b"\1\0\0\0" * 99), "every other uint16 is 0.*`dtype`"),
        (lambda: nanogpt("d/a", [1]) and write("d/b.py", "x") and "d", r"b\.py.*glob"),
    ],
)
def test_files_that_would_be_misread_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        tokens_of(make())


def test_other_ways_to_name_and_store_tokens():
    ids = [EOT, *range(1, 40)]
    megatron("m", ids)
    sources = [
        "m",
        "m.idx",
        npy("rows", np.reshape(ids, (4, 10))),
        {"path": write("wide.bin", np.array(ids, "<u4").tobytes()), "dtype": "uint32"},
        write("packed.bin.gz", gzip.compress(np.array(ids, "<u2").tobytes())),
        {"path": nanogpt("long", ids * 3), "max_tokens": 40},
    ]
    for source in sources:
        assert tokens_of(source) == ids


def test_an_input_ids_column():
    rows = {
        "input_ids": [[1, 2, EOT], [EOT, 3], [], [4, 5, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 1], [], [1, 1, 0, 0]],
    }
    pyarrow.parquet.write_table(pyarrow.table(rows), "a.parquet")
    write("a.jsonl", '{"input_ids": [1, 2]}\n{"input_ids": [3]}\n{"input_ids": [4, 5]}\n')
    write("a.csv", 'input_ids\n"[1, 2]"\n[3]\n"[4, 5]"\n')
    for path in "a.parquet", "a.jsonl", "a.csv":
        assert tokens_of(path) == [EOT, 1, 2, EOT, 3, EOT, 4, 5]
    with pytest.raises(UserError, match=r"b\.jsonl, line 2, position 1: token id 65537"):
        tokens_of(write("b.jsonl", '{"input_ids": [1]}\n{"input_ids": [2, 65537]}\n'))


def test_copies_in_a_token_file_fall_on_one_side():
    texts = documents(100)
    path = nanogpt("a", byte_stream(texts * 2))
    data = LilmDataModule(train=path, val_fraction=0.1, seq_len=8)
    train, val = as_documents(training_tokens(data)), as_documents(scored(data, "val"))
    assert val and not set(train) & set(val)
    assert sorted(train + val) == sorted(texts * 2)


def test_a_hundred_billion_tokens_open_unread_and_every_read_is_checked():
    with Path("huge.bin").open("wb") as file:
        file.truncate(2 * 10**11)
    data = LilmDataModule(train="huge.bin", seq_len=2048, batch_size=2)
    train, val = data.prepare()
    assert (train.tokens, val.tokens) == (10**11 - 10**6, 10**6 + 1)
    step = 10**12
    assert data.train_batch(step)["inputs"].shape == (2, 2048)
    position = data.plan.segment(step).place(step, 0)[1] * 2048 + 5
    with Path("huge.bin").open("r+b") as file:
        file.seek(2 * position)
        file.write(struct.pack("<H", 999))
    with pytest.raises(UserError, match=f"huge.bin, position {position}: token id 999"):
        LilmDataModule(train="huge.bin", seq_len=2048, batch_size=2).train_batch(step)


def test_the_fingerprint_of_a_sampled_corpus_follows_its_content(monkeypatch):
    monkeypatch.setattr(binary, "MOST_SCANNED_TOKENS", 5000)
    ids = random.Random(0).choices(range(1, 256), k=9000)

    def fingerprint(stem, ids):
        data = LilmDataModule(test={"path": nanogpt(stem, ids), "name": "a"})
        assert data.prepare()[0].documents is None
        return data.fingerprints()

    assert fingerprint("a", ids) == fingerprint("b", ids) != fingerprint("c", ids[::-1])


def test_thousands_of_shards_need_few_descriptors():
    for number in range(2000):
        nanogpt(f"many/{number:04}", [1 + number % 200] * 8)
    before = len(list(Path("/dev/fd").iterdir()))
    data = LilmDataModule(train="many", val_fraction=0, seq_len=8, batch_size=1999)
    assert len(data.train_batch(0)["inputs"].unique()) == 200
    assert len(list(Path("/dev/fd").iterdir())) <= before


def test_a_file_cut_short_during_a_run_is_named():
    data = LilmDataModule(train=nanogpt("a", [1] * 99), val_fraction=0, seq_len=8)
    data.prepare()
    os.truncate("a.bin", 4)
    with pytest.raises(UserError, match=r"a\.bin has changed while in use"):
        data.train_batch(0)
