"""Train with a delay added to each read of tokens, as a network file system adds one.

    python benchmarks/slow_reads.py /usr/share/doc/linux-doc-6.1/html/_sources

To measure another checkout, put it on PYTHONPATH. The first steps are not timed, so that batches
which were read ahead at the start give no advantage.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.tokens.corpus import TokenFile
from lilm_lightning.model import LilmConfig
from lilm_lightning.training.module import LilmModule

UNTIMED_STEPS, SEQ_LEN = 10, 32
#: Rows a step, milliseconds added to a read, and steps that are timed.
CASES = [(256, 0, 15), (256, 5, 15), (16, 0, 100), (16, 5, 100)]


class Stopwatch(Callback):
    def __init__(self) -> None:
        self.step_starts: list[float] = []
        self.step_ends: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.step_starts.append(time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        self.step_ends.append(time.perf_counter())

    def on_validation_end(self, *_: Any) -> None:
        self.validation = time.perf_counter() - self.step_ends[-1]


def measure(corpus: Path, rows: int, delay_ms: float, steps: int) -> str:
    """Return the table's cells for one run."""
    torch.manual_seed(0)
    sizes = {"seq_len": SEQ_LEN, "batch_size": rows, "micro_batch_size": 64}
    data = LilmDataModule(str(corpus), val_max_bytes=50_000, **sizes)
    data.prepare()
    shape = {"n_layer": 4, "n_conv_layers": 2, "n_embd": 128, "intermediate_size": 344}
    module = LilmModule(LilmConfig(vocab_size=257, n_head=4, kv_heads=2, **shape))
    read, watch, total = TokenFile.read, Stopwatch(), UNTIMED_STEPS + steps

    def slow_read(*arguments: Any) -> Any:
        time.sleep(delay_ms / 1000)
        return read(*arguments)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = Trainer(
        max_steps=total,
        val_check_interval=total,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=[watch],
        devices=1,
        **dict.fromkeys(quiet, False),
    )
    TokenFile.read = slow_read if delay_ms else read
    try:
        trainer.fit(module, data)
    finally:
        TokenFile.read = read
    starts, ends = watch.step_starts[UNTIMED_STEPS:], watch.step_ends[UNTIMED_STEPS - 1 :]
    step_ms = 1000 * (ends[-1] - ends[0]) / steps
    wait_ms = 1000 * (sum(starts) - sum(ends[:-1])) / steps
    loss = float(trainer.callback_metrics["val/loss"])
    return f"{step_ms:.1f} | {wait_ms:.1f} | {watch.validation:.2f} | {loss:.5f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, help="a folder of text files")
    corpus = parser.parse_args().corpus
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print("| rows | added to a read, ms | step, ms | of that, between steps |", end="")
    print(" validation, s | val/loss |\n| ---: | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LILM_CACHE"] = cache
        for rows, delay_ms, steps in CASES:
            print(f"| {rows} | {delay_ms} | {measure(corpus, rows, delay_ms, steps)} |", flush=True)


if __name__ == "__main__":
    main()
