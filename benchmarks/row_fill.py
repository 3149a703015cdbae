"""How full packing makes the rows of conversation files, and what it costs at scale.

python benchmarks/row_fill.py chats/*.json* --tokenizer HuggingFaceTB/SmolLM2-135M
python benchmarks/row_fill.py --conversations 3000000
"""

import argparse
import json
import random
import tempfile
import time
import tracemalloc
from pathlib import Path

from lilm_lightning.data import LilmDataModule
from lilm_lightning.data.batches.conversation_rows import training_rows


def fill(path: str, tokenizer: str, lengths: list[int]) -> None:
    """`bound` is the fill of the fewest rows that the tokens could take, were they cut anywhere."""
    (text,) = LilmDataModule(path, val_fraction=0, tokenizer=tokenizer).prepared.train.values()
    for length in lengths:
        packing = training_rows(text, length).packing
        result = "nothing fits"
        if packing.rows:
            bound = packing.tokens / (-(-packing.tokens // length) * length)
            result = f"{packing.rows:>4} rows, {packing.fill:6.1%} full, bound {bound:6.1%}"
        cut = packing.cut_at_turn + packing.cut_in_answer
        print(f"{Path(path).name:<24}{length:>6}  {result}; {cut} cut, {packing.too_long} left out")


def scale(count: int, length: int) -> None:
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            for number in range(count):
                ids = [*number.to_bytes(4), *[1] * int(draw.lognormvariate(3.5, 0.8))]
                mask = [0] * 3 + [1] * (len(ids) - 3)
                file.write(json.dumps({"input_ids": ids, "loss_mask": mask}) + "\n")
        data = LilmDataModule(str(path), seq_len=length, batch_size=64)
        (text,) = data.prepared.train.values()
        tracemalloc.start()
        started = time.process_time()
        packing = training_rows(text, length).packing
        seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{packing}: packed in {seconds:.1f} s and {peak / 1e6:,.0f} MB")
        data.train_batch(0)
        started = time.process_time()
        data.train_batch(1)
        print(f"A row is read in {(time.process_time() - started) / 64 * 1e3:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1024, 2048])
    parser.add_argument("--conversations", type=int, help="Pack this many made-up ones.")
    given = parser.parse_args()
    for name in given.files:
        fill(name, given.tokenizer, given.lengths)
    if given.conversations:
        scale(given.conversations, given.lengths[-1])
