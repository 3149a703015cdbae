"""Small corpora for the data tests, and ways to look at what a DataModule serves."""

import csv
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import torch

from lilm_lightning.data import LilmDataModule

EOT = 256
WORDS = [
    "the",
    "of",
    "model",
    "token,",
    "café",
    "naïve",
    "日本語",
    "🙂",
    "data\nriver",
    "stone",
    '"quoted"',
    "light",
    "42",
    "NA",
]


def documents(count, words=30, seed=0):
    """Distinct texts, each ending in one newline as a text file does."""
    rng = random.Random(seed)
    return [
        f"doc {seed} {number} " + " ".join(rng.choices(WORDS, k=rng.randint(1, 2 * words))) + ".\n"
        for number in range(count)
    ]


def serialised(texts, extension):
    if extension == "jsonl":
        return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    if extension == "json":
        return json.dumps([{"text": text} for text in texts], ensure_ascii=False, indent=1) + "\n"
    if extension == "txt":
        return "".join(f"{text}" for text in texts)
    buffer = io.StringIO()
    dialect = {"delimiter": "\t" if extension == "tsv" else ",", "lineterminator": "\n"}
    csv.writer(buffer, **dialect).writerows([("id", "text"), *enumerate(texts)])
    return buffer.getvalue()


def write(name, content):
    """Save bytes, a string, or a list of documents in the format of the name's extension."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet" and isinstance(content, list):
        pyarrow.parquet.write_table(pyarrow.table({"text": content}), path, row_group_size=7)
        return str(path)
    if isinstance(content, list):
        content = serialised(content, path.suffix[1:])
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def byte_stream(texts):
    return [token for text in texts for token in (EOT, *text.encode())]


def scored(data, split):
    """The targets of one evaluation pass, after the end-of-text that precedes the first."""
    batches = list(data.eval_loader(split))
    targets = torch.cat([batch["targets"].flatten() for batch in batches])
    return [int(batches[0]["inputs"][0, 0]), *targets[targets != -100].tolist()]


def tokens_of(source, **options):
    return scored(LilmDataModule(test=source, **options), "test")


def training_tokens(data, name=None):
    """Every token on the training side, the last partial window included."""
    selection = data._split("train")[name or data.source_names("train")[0]]
    return selection.read(0, len(selection)).tolist()


def windows_per_epoch(data):
    return sum(cursor.windows for cursor in data.plan.segments[-1].cursors)


def as_documents(tokens):
    parts = np.split(tokens, np.flatnonzero(np.array(tokens) == EOT))
    return [bytes(part[1:].tolist()).decode() for part in parts if len(part)]


def start_python(code, **options):
    """A process that has imported the data layer, with shards of 4 kB."""
    header = (
        "from lilm_lightning.data import *\nfrom lilm_lightning.data.tokens import shard_writer\n"
    )
    command = [sys.executable, "-c", f"{header}shard_writer.SHARD_BYTES = 4000\n{code}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def finish(process):
    """Its output, once it has ended well."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors
