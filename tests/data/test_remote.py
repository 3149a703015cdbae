"""URLs, object stores and the Hub, the last through a loopback stand-in for its API."""

import gzip
import hashlib
import json
import os
import re
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from pathlib import Path
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest

from lilm_lightning.data import LilmDataModule, Source
from lilm_lightning.data.tokens.preparation import prepare_corpus
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.redaction import redact
from tests.data.corpora import (
    byte_stream,
    documents,
    finish,
    scored,
    serialised,
    start_python,
    tokens_of,
    training_tokens,
    write,
)
from tests.data.test_binary import megatron
from tests.data.test_tokenizers import saved_tokenizer

TEXTS = documents(40)
COMMIT = "c" * 40
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/*/train-*}
- config_name: sample
  data_files:
  - {split: train, path: data/b/train-*}
  - {split: validation, path: data/b/held-*}
---
"""


@pytest.fixture
def site(serve):
    Path("site").mkdir()
    return serve(SimpleHTTPRequestHandler, directory="site")


def write_hub_layout(folder):
    write(f"{folder}/README.md", CARD)
    write(f"{folder}/data/a/train-0.parquet", TEXTS[:10])
    write(f"{folder}/data/b/train-0.parquet", TEXTS[10:20])
    write(f"{folder}/data/b/train-1.parquet", TEXTS[20:30])
    write(f"{folder}/data/b/held-0.parquet", TEXTS[30:])
    return folder


def test_urls_of_each_kind(site):
    write("site/a.parquet", TEXTS)
    write("site/a.csv", TEXTS)
    write("site/a b.jsonl.gz", gzip.compress(serialised(TEXTS, "jsonl").encode()))
    write("site/parts/1.json", TEXTS[:9])
    write("site/parts/2.json", TEXTS[9:])
    megatron("site/m", byte_stream(TEXTS), "<i4", 4)
    for name in "a.parquet", "a.csv?download", "a%20b.jsonl.gz", "parts/*.json", "m.bin":
        assert tokens_of(f"http://{site.address}/{name}") == byte_stream(TEXTS)
    with pytest.raises(UserError, match="is a web page"):
        tokens_of(f"http://{site.address}/parts/")


def test_a_url_is_checked_for_changes_and_outlives_its_server(site):
    url = f"http://{site.address}/a.jsonl"
    for count in 40, 5:
        write("site/a.jsonl", TEXTS[:count])
        assert tokens_of(url) == byte_stream(TEXTS[:count])
    site.stop()
    assert tokens_of(url) == byte_stream(TEXTS[:5])
    with pytest.raises(UserError, match="cannot be fetched"):
        tokens_of(f"http://{site.address}/other.txt")


def test_a_download_that_breaks_off_is_refused(serve):
    class BreaksOff(SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            target.write(source.read(100))

    write("site/a.txt", TEXTS)
    with pytest.raises(UserError, match=r"a\.txt: .*broke off"):
        tokens_of(f"http://{serve(BreaksOff, directory='site').address}/a.txt")


def test_an_outage_is_not_taken_for_a_missing_megatron_index(serve):
    class NoIndex(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if self.path.endswith(".idx") else super().send_head()

    megatron("site/m", byte_stream(TEXTS))
    with pytest.raises(UserError, match=r"m\.idx: cannot be fetched"):
        tokens_of(f"http://{serve(NoIndex, directory='site').address}/m.bin")


def test_credentials_reach_no_message_and_no_cache_file(site, capfd):
    def url(name, password="s3cret"):
        return f"http://me:{password}@{site.address}/{name}?signature=s3cret"

    write("site/a.jsonl", TEXTS)
    write("site/a.bin", np.array(byte_stream(TEXTS), "<u2").tobytes())
    write("site/bad.jsonl", "{")
    write("site/bad.bin", b"\xff\xff")
    write("site/bad.txt.gz", b"not gzip")
    data = LilmDataModule(val=[url("a.jsonl"), url("a.bin")])
    said = [data.prepare(), data.fingerprints(), Source(url("a.txt"))]
    failing = [url(name) for name in ("gone.txt", "bad.jsonl", "bad.bin", "bad.txt.gz")]
    for source in *failing, "nostore://key:s3cret/s3cret@bucket/a.txt":
        with pytest.raises(UserError) as refusal:
            tokens_of(source)
        said.append(refusal.value)
    site.stop()
    said += [tokens_of(url("a.jsonl")), capfd.readouterr()]
    said += [(path, path.read_bytes()) for path in Path("cache").rglob("*") if path.is_file()]
    assert "s3cret" not in repr(said)


def test_an_object_store(tmp_path):
    store, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe(f"{root}/c/2.parquet", Path(write("a.parquet", TEXTS[9:])).read_bytes())
    store.pipe(f"{root}/c/1.jsonl", serialised(TEXTS[:9], "jsonl").encode())
    store.pipe(f"{root}/c/.hidden", b"\xff")
    assert tokens_of(f"{root}/c") == tokens_of(f"{root}/c/*") == byte_stream(TEXTS)
    store.rm(root, recursive=True)


def test_a_local_data_set_in_the_hubs_layout(capfd):
    folder = write_hub_layout("set")
    sample = {"path": folder, "subset": "sample"}
    data = LilmDataModule(train=[folder, sample], val=sample, seq_len=8)
    assert training_tokens(data, "set") == byte_stream(TEXTS[:30])
    assert training_tokens(data, "set-2") == byte_stream(TEXTS[10:30])
    assert scored(data, "val") == byte_stream(TEXTS[30:])
    assert capfd.readouterr() == ("", "")
    write("set/data/b/train-2.parquet", ["new"])
    assert tokens_of({**sample, "split": "train"}) == byte_stream([*TEXTS[10:30], "new"])
    with pytest.raises(UserError, match=r"no split 'test'.*train, validation"):
        tokens_of(sample)
    with pytest.raises(UserError, match=r"'smaple' not found.*sample"):
        tokens_of({"path": folder, "subset": "smaple"})


def test_a_pushed_data_set_without_a_card_keeps_its_splits_apart():
    write("set/data/train-00000-of-00001.parquet", TEXTS[:30])
    write("set/data/test-00000-of-00001.parquet", TEXTS[30:])
    data = LilmDataModule(train="set", val_fraction=0, seq_len=8)
    assert training_tokens(data) == byte_stream(TEXTS[:30])


class Hub(BaseHTTPRequestHandler):
    """Serves hub/<name> as the repository lab/<name>, at the tag v1."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        found = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/lab/(\w+)(?:/([\w-]+)/(\w+)/?(.*))?", path
        )
        if not found or not (root := Path("hub", found[1])).is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        _, action, revision, name = found.groups()
        if revision not in (None, "v1", COMMIT):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if action in (None, "revision"):
            return self.answer(200, json.dumps({"id": f"lab/{root.name}", "sha": COMMIT}).encode())
        if not (root / name).exists():
            return self.answer(404, X_Error_Code="EntryNotFound")
        if action == "resolve":
            content, status = (root / name).read_bytes(), 200
            if span := re.findall(r"\d+", self.headers.get("Range", "")):
                content, status = content[int(span[0]) : int(span[1]) + 1], 206
            return self.answer(status, content, ETag=hashlib.sha1(name.encode()).hexdigest())
        deep = action == "paths-info" or "recursive=true" in self.path.lower()
        paths = sorted((root / name).glob("**/*" if deep else "*"))
        if action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            paths = [p for p in paths if f"paths={p.relative_to(root)}&" in f"{asked}&"]
        entries = [
            {
                "type": "file" if entry.is_file() else "directory",
                "path": str(entry.relative_to(root)),
                "size": entry.stat().st_size,
                "oid": COMMIT,
            }
            for entry in paths
        ]
        return self.answer(200, json.dumps(entries).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        headers |= {"Content_Length": len(content), "X_Repo_Commit": COMMIT}
        headers["X_HF_Warning"] = "unauthenticated; Log in for faster downloads."
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def hub_environment(hub):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://{hub.address}", "HF_HOME": str(Path("hf").absolute())}
    return environment | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}


@pytest.mark.slow
def test_the_hub_is_streamed_up_to_the_cap_and_then_not_needed(serve):
    write_hub_layout("hub/set")
    path = saved_tokenizer("byte-level", "hub/model")
    hub = serve(Hub)
    hub.requests = []
    environment = hub_environment(hub)
    code = """
import sys
source = {"path": "lab/set", "subset": "sample", "revision": "v1", "max_tokens": 200}
data = LilmDataModule(train=source, val=source, tokenizer="lab/model@v1", seq_len=8)
data.prepare()
print(data.fingerprints(), "datasets" in sys.modules)
"""
    local = {"path": "hub/set", "subset": "sample", "max_tokens": 200}
    data = LilmDataModule(train=local, val=local, tokenizer=path, seq_len=8)
    data.prepare()
    output, errors = finish(start_python(code, env=environment))
    assert output == f"{data.fingerprints()} True\n"
    assert all(line.startswith(("Tokenizing", "Checking")) for line in errors.splitlines() if line)
    fetched = {path.rpartition("/data/")[2] for method, path in hub.requests if "resolve" in path}
    assert "b/train-0.parquet" in fetched and "b/train-1.parquet" not in fetched
    hub.requests.clear()
    missing = """
from lilm_lightning.errors import UserError
try:
    LilmDataModule(train="lab/gone").prepare()
except UserError as error:
    print(error)
"""
    output, errors = finish(start_python(code + missing, env=environment))
    assert output.startswith(f"{data.fingerprints()} False\n") and not errors
    assert "lab/gone: no such file or folder, and the Hub lookup failed" in output
    assert {path.split("lab/")[1][:4] for _, path in hub.requests if "lab/" in path} == {"gone"}


def test_a_redacted_url_is_served_from_the_cache(site):
    def prepared(url, expected=None):
        return prepare_corpus("a", Source(url), "train", ByteTokenizer(), expected).fingerprint

    url = f"http://me:s3cret@{site.address}/a.jsonl?signature=s3cret"
    with pytest.raises(UserError, match="Give the whole URL again"):
        prepared(redact(url))
    write("site/a.jsonl", TEXTS)
    first = prepared(url)
    assert prepared(redact(url)) == prepared(url.replace("s3cret", "***")) == first
    write("site/a.jsonl", TEXTS[:5])
    second = prepared(url.replace("s3cret", "other"))
    site.stop()
    assert [prepared(redact(url), wanted) for wanted in (first, second)] == [first, second]
    for expected in None, "0" * 32:
        with pytest.raises(UserError, match="Give the whole URL again"):
            prepared(redact(url), expected)
