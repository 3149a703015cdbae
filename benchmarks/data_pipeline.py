"""Measure the data layer: preparation, opening a huge corpus, and the loader.

    python benchmarks/data_pipeline.py /usr/share/doc/linux-doc-6.1/html/_sources

Every measurement runs in a fresh process with a cold token cache. Memory is the peak resident
size of that process (Linux only), as growth over what it held after its imports.
"""

import argparse
import json
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from lilm_lightning.data import LilmDataModule, Tokenizer

SEQ_LEN = 2048
LLMC_HEADER = (20240520, 1)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(with_cache, cache, function, *arguments).result()


def with_cache(cache: str, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ["LILM_CACHE"] = cache
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # progress bars would break up the tables
    return function(*arguments)


def memory_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def measured(work: Callable[[], Any]) -> tuple[float, float]:
    """Seconds, and the growth of peak memory in MB."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory_mb("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - start, memory_mb("VmHWM") - before


def bare_call(folder: Path, state: dict[str, Any]) -> float:
    """The library's fastest batch call, on documents that are already in memory."""
    tokenizer = tokenizers.Tokenizer.from_str(state["json"])
    texts = [path.read_text() for path in sorted(folder.rglob("*")) if path.is_file()]
    return measured(lambda: tokenizer.encode_batch_fast(texts, add_special_tokens=False))[0]


def prepare(path: Path, state: dict[str, Any]) -> tuple[float, float]:
    data = LilmDataModule(train=str(path))
    data.use_tokenizer(Tokenizer.from_state(state))
    return measured(data.prepare)


def open_and_fetch(path: Path, state: dict[str, Any]) -> tuple[float, float, float, int]:
    """Seconds and MB up to the first batch, MB for the whole process, and open descriptors."""
    data = LilmDataModule(train=str(path), seq_len=SEQ_LEN, batch_size=256)
    data.use_tokenizer(Tokenizer.from_state(state))
    seconds, growth = measured(lambda: data.train_batch(123_456_789))
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    return seconds, growth, memory_mb("VmHWM"), descriptors


def loader_rate(train: Any) -> float:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    data = LilmDataModule(train=train, seq_len=SEQ_LEN, batch_size=256, micro_batch_size=16)
    batches = iter(data.train_dataloader())
    start, tokens = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 2:
        tokens += next(batches)["inputs"].numel()
    return tokens / seconds


def write_corpora(texts: list[str], scale: int, folder: Path) -> dict[str, Path]:
    """The text `scale` times over, in three layouts. No two documents are equal."""
    (folder / "files").mkdir(parents=True)
    with (folder / "all.txt").open("w") as text, (folder / "all.jsonl").open("w") as lines:
        for number, original in enumerate(texts * scale):
            document = f"{number}\n{original}"
            (folder / "files" / f"{number:07}.txt").write_text(document)
            text.write(document)
            lines.write(json.dumps({"text": document}, ensure_ascii=False) + "\n")
    return {
        "a folder": folder / "files",
        "one text file": folder / "all.txt",
        "one JSONL file": folder / "all.jsonl",
    }


def write_sparse_shards(folder: Path, shards: int, tokens: int) -> Path:
    folder.mkdir()
    for number in range(shards):
        with (folder / f"{number:05}.bin").open("wb") as file:
            file.write(np.array([*LLMC_HEADER, tokens // shards], "<i4").tobytes())
            file.truncate(1024 + 2 * (tokens // shards))
    return folder


def report_preparation(
    texts: list[str], state: dict[str, Any], scratch: Path, repeats: int
) -> None:
    small, large = (write_corpora(texts, n, scratch / f"times-{n}") for n in (1, 10))
    megabytes = small["one text file"].stat().st_size / 1e6
    bare: list[float] = []
    runs: dict[str, list[tuple[float, float]]] = {layout: [] for layout in small}
    for _ in range(repeats):  # in turn, so that a busy moment slows both sides
        bare.append(in_fresh_process(bare_call, small["a folder"], state))
        for layout, path in small.items():
            runs[layout].append(in_fresh_process(prepare, path, state))
    bare_rate = megabytes / statistics.median(bare)

    def row(layout: str, size: float, seconds: float, growth: float) -> None:
        rate = size / seconds
        cells = f"{size:.0f} | {seconds:.1f} | {rate:.2f} | {rate / bare_rate:.0%} | {growth:.0f}"
        print(f"| {layout} | {cells} |", flush=True)

    print("| preparation | MB | seconds | MB/s | of the bare call | memory growth, MB |")
    print("| --- | --- | --- | --- | --- | --- |")
    cells = f"{megabytes:.0f} | {megabytes / bare_rate:.1f} | {bare_rate:.2f}"
    print(f"| bare `encode_batch_fast` | {cells} | | |")
    for layout, results in runs.items():
        row(layout, megabytes, *map(statistics.median, zip(*results, strict=True)))
    layout = "one text file"
    row(layout, 10 * megabytes, *in_fresh_process(prepare, large[layout], state))


def report_opening(state: dict[str, Any], scratch: Path) -> None:
    single = scratch / "single.bin"
    with single.open("wb") as file:
        file.truncate(2 * 10**11)
    corpora = {
        "one file": single,
        "5,000 llm.c shards": write_sparse_shards(scratch / "sparse", 5000, 10**11),
    }
    print("\n| 100B tokens: open, fetch 256 x 2048 | seconds | memory growth, MB |", end="")
    print(" whole process, MB | descriptors |\n| --- | --- | --- | --- | --- |")
    for name, path in corpora.items():
        seconds, growth, total, descriptors = in_fresh_process(open_and_fetch, path, state)
        print(f"| {name} | {seconds:.2f} | {growth:.0f} | {total:.0f} | {descriptors} |")


def report_loader(scratch: Path) -> None:
    folder, text = scratch / "times-10" / "files", scratch / "times-1" / "all.txt"
    shards = scratch / "small-shards"
    shards.mkdir()
    for number, ids in enumerate(np.array_split(np.fromfile(text, np.uint8), 2000)):
        ids.astype("<u2").tofile(shards / f"{number:04}.bin")
    corpora = {
        "one source": str(folder),
        "2,000 shards": str(shards),
        "a mixture of three": [
            {"path": str(path), "weight": weight}
            for path, weight in ((folder, 0.6), (text, 0.3), (shards, 0.1))
        ],
    }
    print("\n| loader on one core | million tokens/s |\n| --- | --- |")
    for name, train in corpora.items():
        print(f"| {name} | {in_fresh_process(loader_rate, train) / 1e6:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder of text files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--repeats", type=int, default=3, help="runs at the smaller size")
    options = parser.parse_args()
    texts = [path.read_text() for path in sorted(options.corpus.rglob("*")) if path.is_file()]
    if not texts:
        parser.error(f"{options.corpus} holds no files")
    state = LilmDataModule(tokenizer=options.tokenizer).tokenizer.state()
    multiprocessing.set_forkserver_preload([LilmDataModule.__module__])
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores ({platform.machine()}), tokenizers {tokenizers.__version__}, ", end="")
    print(f"{options.tokenizer}, {len(texts):,} documents\n")
    with tempfile.TemporaryDirectory() as scratch:
        report_preparation(texts, state, Path(scratch), options.repeats)
        report_opening(state, Path(scratch))
        report_loader(Path(scratch))


if __name__ == "__main__":
    main()
