"""Text in which no passage occurs twice, so that any trace of one is telling."""

import json
import random
from pathlib import Path

TINY = """\
model:
  config: {n_layer: 2, n_conv_layers: 1, n_embd: 8, n_head: 2, kv_heads: 1, intermediate_size: 8}
  optimizer: {lr: 0.01}
data: {train: a.jsonl, seq_len: 16, batch_size: 8, val_fraction: 0.1}
trainer: {max_steps: 6, log_every_n_steps: 1, precision: 32-true, accelerator: cpu, logger: false}
"""


def random_documents(count, seed=0, words=24):
    draw = random.Random(seed)

    def word():
        return "".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=draw.randint(3, 7)))

    return [" ".join(word() for _ in range(words)) + "\n" for _ in range(count)]


def write_documents(name, texts):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return name


def tiny_experiment(more=""):
    """Writes tiny.yaml and three sources, and gives the flag."""
    for seed, name in enumerate("abc"):
        write_documents(f"{name}.jsonl", random_documents(40, seed, words=10))
    Path("tiny.yaml").write_text(TINY + more)
    return "--config=tiny.yaml"


#: What experiments/race.yaml adds to the reference, at the size of a test.
RACE_OPTIONS = [
    *("--model.config.init=scaled", "--model.optimizer=ScaledMuon"),
    *("--model.config.bigram_rows=31", "--model.config.match_length=3"),
]
