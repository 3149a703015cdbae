"""Time the whole of `lightning prepare`, on text and on conversations, with a cold token cache.

    python benchmarks/prepare.py /usr/share/doc/linux-doc-6.1/html/_sources

To measure another checkout, put it on PYTHONPATH. The large corpus is the text with nine copies
whose words are shuffled, so that none is a near copy. The conversations have one to three
exchanges, made of its lines.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAIN = "from lilm_lightning.cli.main import main; main()"


def documents(texts: list[str], copies: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for copy in range(copies):
        for text in texts:
            words = text.split(" ")
            if copy:
                rng.shuffle(words)
            yield {"text": " ".join(words)}


def conversations(texts: list[str], count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    lines = [line.strip() for text in texts for line in text.splitlines() if len(line) > 60]
    for _ in range(count):
        roles = ["user", "assistant"] * rng.choice([1, 1, 2, 3])
        said = (" ".join(rng.choices(lines, k=rng.randint(1, 3))) for _ in roles)
        yield {"messages": [{"role": r, "content": c} for r, c in zip(roles, said, strict=True)]}


def prepare(path: Path, tokenizer: str) -> tuple[float, float]:
    """Return the command's seconds and CPU-seconds."""
    command = [sys.executable, "-c", MAIN, "prepare", f"--data.train={path}"]
    environment = os.environ | {"LILM_CACHE": str(path.parent / "cache")}
    cpu, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    done = subprocess.run(
        [*command, f"--data.tokenizer={tokenizer}"],
        cwd=path.parent,
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder of text files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="run the inputs whose names contain this")
    options = parser.parse_args()
    texts = [path.read_text() for path in sorted(options.corpus.rglob("*")) if path.is_file()]
    inputs = {
        "a little text": documents(texts[::25], 1),
        "the text": documents(texts, 1),
        "ten times the text": documents(texts, 10),
        "2,000 conversations": conversations(texts, 2000),
        "200,000 conversations": conversations(texts, 200_000),
    }
    print("| `lightning prepare` | MB | seconds | CPU-seconds |\n| --- | ---: | ---: | ---: |")
    for name in (name for name in inputs if options.only in name):
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "corpus.jsonl")
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in inputs[name])
            seconds, cpu = prepare(path, options.tokenizer)
            megabytes = path.stat().st_size / 1e6
            print(f"| {name} | {megabytes:.0f} | {seconds:.1f} | {cpu:.1f} |", flush=True)


if __name__ == "__main__":
    main()
