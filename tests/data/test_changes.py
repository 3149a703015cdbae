"""Input that changes under a run or behind a URL, outages, and what an older version cached."""

import json
import os
import shutil
import time
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from lilm_lightning.data import LilmDataModule, Source, token_cache
from lilm_lightning.data.read import files
from lilm_lightning.data.tokens import binary, shard_writer
from lilm_lightning.data.tokens.chunks import Reader
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from tests.data.corpora import byte_stream, documents, tokens_of, write
from tests.data.test_binary import nanogpt
from tests.data.test_folders import LFS
from tests.data.test_labels import prepared, targets
from tests.data.test_preparation import shard_times

TEXTS = documents(200)


@pytest.mark.parametrize("most_scanned", [10**6, 5000])
def test_a_token_file_that_is_rewritten_stops_the_run(most_scanned, monkeypatch):
    monkeypatch.setattr(binary, "MOST_SCANNED_TOKENS", most_scanned)
    path = Path(nanogpt("a", [1] * 9000))
    data = LilmDataModule(train=path, val_fraction=0, seq_len=8)
    data.prepare()
    assert data.train_batch(0)["inputs"].unique().tolist() == [1]
    status = path.stat()
    time.sleep(0.02)  # the file system's clock is coarse
    nanogpt("a", [2] * 9000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UserError, match=r"a\.bin has changed while in use"):
        data.train_batch(1)


def test_a_file_that_is_edited_while_it_is_tokenized(small_shards, monkeypatch):
    write("c/a.jsonl", TEXTS)
    write("c/b.jsonl", TEXTS)
    encode = shard_writer._encode

    def encode_and_edit(*arguments):
        Path("c/a.jsonl").touch()
        return encode(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shard_writer, "_encode", encode_and_edit)
        with pytest.raises(UserError, match=r"a\.jsonl changed while it was being read"):
            tokens_of("c")
    kept = shard_times()
    assert tokens_of("c") == byte_stream(TEXTS * 2)
    assert kept and kept.items() < shard_times().items()


def test_a_file_rewritten_within_one_tick_of_its_file_systems_clock(monkeypatch):
    def coarse_stamp(status):
        return f"{status.st_size} {status.st_ctime_ns // 10**7}"

    monkeypatch.setattr(files, "local_stamp", coarse_stamp)
    for number in range(10):
        assert targets(prepared(write("a.txt", f"{number}\n"))) == byte_stream([f"{number}\n"])


@pytest.mark.parametrize("header", [None, "Last-Modified"])
def test_new_content_of_the_same_size_behind_a_url(serve, header):
    class Server(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != "Last-Modified" or header:
                super().send_header(name, value)

    url = f"http://{serve(Server, directory='site').address}/a.txt"
    for text in "one\n", "two\n":
        write("site/a.txt", text)
        assert tokens_of(url) == byte_stream([text])


def test_an_outage_is_named_and_costs_no_finished_shard(serve, small_shards):
    class Down(SimpleHTTPRequestHandler):
        def do_GET(self):
            is_down = self.server.is_down and "b.jsonl" in self.path
            return self.send_error(503) if is_down else super().do_GET()

    for name in "ab":
        os.utime(write(f"site/c/{name}.jsonl", TEXTS), (0, 0))
    server = serve(Down, directory="site")
    url, server.is_down = f"http://{server.address}/c/*.jsonl", True
    with pytest.raises(UserError, match=r"b\.jsonl: cannot be fetched.*503") as failure:
        tokens_of(url)
    assert "damaged" not in str(failure.value)
    finished, server.is_down = shard_times(), False
    assert tokens_of(url) == byte_stream(TEXTS * 2)
    assert finished and finished.items() < shard_times().items()


def as_cached_by_0_1(path, read_as, **options):
    """Puts the shards of `read_as` where the first release would have put those of `path`."""
    folder = Path(prepared(read_as).stream.files[0].path).parent
    reader = Reader(Source(path, **options), "train")
    key = shard_writer.source_key(reader.files(), reader, ByteTokenizer())
    stem = f"shards/{token_cache.digest(key, None)}"
    earlier = Path(shutil.move(folder, token_cache.cache_root() / stem))
    record = json.loads((earlier / "0.json").read_text())
    write(earlier / "0.json", json.dumps([f"{stem}/0", *record[1:6]]))


def test_an_earlier_entry_serves_unless_its_file_was_misread():
    as_cached_by_0_1(write("a.txt", "a\n"), write("proof.txt", "cached\n"))
    assert tokens_of("a.txt") == byte_stream(["cached\n"])
    write("labels.jsonl", '{"input_ids": [1, 2], "labels": [-100, 2]}')
    as_cached_by_0_1("labels.jsonl", write("ids.jsonl", '{"input_ids": [1, 2]}'))
    assert targets(prepared("labels.jsonl")) == [2]
    for name, content, options, message in [
        ("b.txt", LFS, {}, "git lfs pull"),
        ("c.tsv", 'id\ttext\n1\tz\n2\t"a\n3\tb"\n', {}, "joins 2 lines"),
        ("d.txt", "a\n", {"separator": "--"}, "does not occur"),
    ]:
        as_cached_by_0_1(write(name, content), write(f"{name}.md", "misread\n"), **options)
        with pytest.raises(UserError, match=message):
            prepared(name, **options)
