"""The token cache: reuse, change, damage, interruption and shared work."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from lilm_lightning.data import LilmDataModule, token_cache
from lilm_lightning.errors import UserError
from tests.data.corpora import (
    byte_stream,
    documents,
    finish,
    scored,
    start_python,
    tokens_of,
    write,
)

pytestmark = pytest.mark.usefixtures("small_shards")
TEXTS = documents(200)


def shard_times():
    finished = Path("cache").glob("v*/shards/*/[0-9]*.json")
    return {path: path.with_suffix(".bin").stat().st_mtime_ns for path in finished}


def fingerprints(source, **options):
    data = LilmDataModule(train=source, seq_len=8, **options)
    data.prepare()
    return data.fingerprints()


def test_a_warm_cache_is_reused_in_silence(capfd):
    path = write("a.jsonl", TEXTS)
    first, written = fingerprints(path), shard_times()
    capfd.readouterr()
    assert (fingerprints(path), shard_times()) == (first, written)
    assert len(written) > 5
    assert capfd.readouterr() == ("", "")


def test_fingerprints_follow_content_alone():
    path = write("a.jsonl", TEXTS)
    first = fingerprints(path)
    Path(path).touch()
    assert fingerprints(path) == first
    shutil.rmtree("cache")
    for number in range(0, 200, 20):
        write(f"elsewhere/a/{number:03}.csv", TEXTS[number : number + 20])
    assert fingerprints("elsewhere/a") == first
    write(path, [*TEXTS[:-1], TEXTS[-1].upper()])
    assert fingerprints(path)["train"] != first["train"]


def test_the_cache_notices_a_changed_file_option_or_format(monkeypatch):
    path = Path(write("a.txt", "one two\n"))
    status = path.stat()
    assert tokens_of(path) == byte_stream(["one two\n"])
    time.sleep(0.02)  # the file system's clock is coarse
    write(path, "six two\n")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tokens_of(path) == byte_stream(["six two\n"])
    assert tokens_of({"path": path, "separator": " "}) == byte_stream(["six", "two"])
    assert tokens_of({"path": path, "max_tokens": 4}) == byte_stream(["six"])
    before = len(shard_times())
    monkeypatch.setattr(token_cache, "FORMAT_VERSION", token_cache.FORMAT_VERSION + 1)
    tokens_of(path)
    assert len(shard_times()) == before + 1


def test_only_a_changed_file_is_tokenized_again():
    write("c/a.jsonl", TEXTS)
    write("c/b.jsonl", TEXTS[:50])
    tokens_of("c")
    before = shard_times()
    write("c/b.jsonl", TEXTS[:1])
    assert tokens_of("c") == byte_stream([*TEXTS, TEXTS[0]])
    assert len(shard_times().items() - before.items()) == 1


def test_a_cap_moves_when_an_earlier_file_shrinks():
    write("c/b.jsonl", TEXTS)
    for count in 25, 1:
        write("c/a.jsonl", TEXTS[:count])
        cap = len(byte_stream(TEXTS[:25])) + 10
        assert (
            tokens_of({"path": "c", "max_tokens": cap}) == byte_stream(TEXTS[:count] + TEXTS)[:cap]
        )


@pytest.mark.parametrize("cap", [2, 100, 4001, 9000, 10**9])
def test_max_tokens_is_exact(cap):
    data = LilmDataModule(test={"path": write("a.jsonl", TEXTS), "max_tokens": cap})
    (summary,), kept = data.prepare(), byte_stream(TEXTS)[:cap]
    assert scored(data, "test") == kept
    assert (summary.tokens, summary.documents) == (len(kept), kept.count(256))
    assert summary.text_bytes == len(kept) - kept.count(256)


@pytest.mark.parametrize("pattern", ["shards/*/2.bin", "shards/*/2.index", "corpora/*.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 10)])
def test_a_damaged_cache_is_mended(pattern, damage):
    path = write("a.jsonl", TEXTS)
    tokens_of(path)
    damage(next(Path("cache").glob(f"v*/{pattern}")))
    assert tokens_of(path, seq_len=100) == byte_stream(TEXTS)


def test_an_unusable_cache_names_the_way_out(monkeypatch):
    monkeypatch.setenv("LILM_CACHE", write("not-a-folder", "x"))
    with pytest.raises(UserError, match="set LILM_CACHE"):
        tokens_of(write("a.txt", "a"))


@pytest.mark.parametrize("parts", [2, 3, 7])
@pytest.mark.parametrize("files", [1, 4])
def test_parts_divide_the_work_and_leave_none(parts, files):
    for number in range(files):
        write(f"c/{number}.jsonl", TEXTS[number * 200 // files : (number + 1) * 200 // files])
    shares = [LilmDataModule(test="c").prepare(part=(i, parts))[0] for i in reversed(range(parts))]
    assert all(share.tokens for share in shares)
    assert sum(share.tokens for share in shares) == len(byte_stream(TEXTS))
    written = shard_times()
    assert tokens_of("c") == byte_stream(TEXTS)
    assert shard_times() == written


@pytest.mark.parametrize("done", [(0, 1, 2), (1,), (2, 0)])
def test_parts_of_a_capped_source_and_missing_parts(done):
    source = {"path": write("a.jsonl", TEXTS), "max_tokens": 20_000}
    for index in done:
        assert LilmDataModule(test=source).prepare(part=(index, 3))[0].tokens < 12_000
    assert tokens_of(source) == byte_stream(TEXTS)[:20_000]


def test_a_stage_touches_only_its_own_sources():
    data = LilmDataModule(train="gone.txt", test=write("a.txt", "a"))
    assert [summary.split for summary in data.prepare("test")] == ["test"]
    assert list(data.fingerprints()) == ["test"]
    data = LilmDataModule(train="gone.txt", val="a.txt", test="gone.txt")
    assert [summary.split for summary in data.prepare("validate")] == ["val"]


def test_kill_9_keeps_finished_shards_and_no_partial_output():
    texts = documents(8000)
    path = write("a.jsonl", texts)
    process = start_python(f"LilmDataModule(test={path!r}).prepare()")
    while len(shard_times()) < 5:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    finished = shard_times()
    assert tokens_of(path) == byte_stream(texts)
    assert finished.items() < shard_times().items()
    assert not list(Path("cache").rglob("*.partial"))


@pytest.mark.slow
def test_processes_on_one_cold_cache_agree():
    path = write("a.jsonl", documents(4000))
    # They wait for one another, since imports take longer than the work.
    code = f"""
data = LilmDataModule(train={path!r}, tokenizer="bpe:300", seq_len=8)
print(flush=True)
import sys; sys.stdin.read()
data.prepare(part=PART)
data.prepare()
print(data.fingerprints())
"""
    reading, writing = os.pipe()
    parts = "None", "None", "(0, 2)", "(1, 2)"
    processes = [start_python(code.replace("PART", part), stdin=reading) for part in parts]
    for process in processes:
        process.stdout.readline()
    os.close(writing)
    os.close(reading)
    outputs = [finish(process) for process in processes]
    assert sum(errors.count("Training a BPE") for _, errors in outputs) == 1
    shutil.rmtree("cache")
    alone = fingerprints(path, tokenizer="bpe:300")
    assert {output.strip() for output, _ in outputs} == {str(alone)}
