"""Input that changes under a run or behind a URL, outages, and what an older version cached."""

import json
import os
import shutil
import time
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from lilm_lightning.data import LilmDataModule, Source, token_cache
from lilm_lightning.data.read import listing, remote
from lilm_lightning.data.tokens import binary, shard_writer
from lilm_lightning.data.tokens.chunks import Reader
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from tests.data.corpora import byte_stream, documents, serialised, tokens_of, write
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
    path.chmod(0o600)
    if most_scanned > 9000:
        path.touch()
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

    monkeypatch.setattr(listing, "local_stamp", coarse_stamp)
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


class Flaky(BaseHTTPRequestHandler):
    """Each download meets the next of the server's `faults`: a status, or where it breaks off."""

    def do_GET(self):
        content, status = serialised(TEXTS, "jsonl").encode(), 200
        fault = next(self.server.faults, None) if self.command == "GET" else None
        if fault in (429, 503):
            return self.send_error(fault)
        if self.server.has_ranges and (span := self.headers.get("Range")):
            content, status = content[int(span.strip("bytes=-")) :], 206
        self.send_response(status)
        self.send_header("ETag", "1")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.command == "GET" and self.wfile.write(content[:fault])

    do_HEAD = do_GET


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_goes_on_after_an_outage(serve, has_ranges, capfd):
    server = serve(Flaky)
    server.has_ranges, server.faults = has_ranges, iter([503, 9000, 503, 429, 503, 12_000])
    assert tokens_of(f"http://{server.address}/a.jsonl") == byte_stream(TEXTS)
    assert "(HTTP 503). Trying again" in capfd.readouterr().err


def test_an_outage_that_lasts_is_named_and_costs_no_finished_shard(serve, small_shards):
    class Down(SimpleHTTPRequestHandler):
        def do_GET(self):
            is_down = self.server.is_down and "b.jsonl" in self.path
            return self.send_error(503) if is_down else super().do_GET()

    for name in "ab":
        os.utime(write(f"site/c/{name}.jsonl", TEXTS), (0, 0))
    server = serve(Down, directory="site")
    url, server.is_down = f"http://{server.address}/c/*.jsonl", True
    with pytest.raises(UserError, match=r"b\.jsonl: .*server fails.*HTTP 503") as failure:
        tokens_of(url)
    assert "damaged" not in str(failure.value)
    finished, server.is_down = shard_times(), False
    assert tokens_of(url) == byte_stream(TEXTS * 2)
    assert finished and finished.items() < shard_times().items()


def test_only_a_server_that_has_answered_is_waited_for(serve, monkeypatch):
    os.utime(write("site/a.txt", "a\n"), (0, 0))
    os.utime(write("site/b.txt", "b\n"), (0, 0))
    server = serve(SimpleHTTPRequestHandler, directory="site")
    monkeypatch.setattr(remote, "_servers_reached", set())
    server.stop()
    started = []

    def restart(_):
        started.append(serve(SimpleHTTPRequestHandler, server.server_port, directory="site"))

    monkeypatch.setattr(remote, "time", type("Clock", (), {"sleep": restart}))
    with pytest.raises(UserError, match="out of reach"):
        tokens_of(f"http://{server.address}/a.txt")
    assert not started
    restart(0)
    tokens_of(f"http://{server.address}/a.txt")
    started[0].stop()
    assert tokens_of(f"http://{server.address}/b.txt") == byte_stream(["b\n"])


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
