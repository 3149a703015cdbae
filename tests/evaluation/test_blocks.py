"""A loss is kept block by block, in a way that depends on the text alone."""

from pathlib import Path

import pytest

from lilm_lightning.release import TrainedModel, score
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.scores import read_examples
from tests.chats import turns
from tests.records import curve, only_run, runs
from tests.scorers import answering_experiment, capitals, write_rows
from tests.texts import random_documents, tiny_experiment, write_documents


def test_the_blocks_add_up_to_each_loss_in_any_order_of_sources_and_size_of_batch(command):
    command("fit", tiny_experiment(), "--data.tokenizer=bpe:280")
    for name, seed in (("x", 7), ("y", 8)):
        write_documents(f"{name}.jsonl", random_documents(20, seed))
    command("test", "--ckpt_path=tiny", "--data.test=[x.jsonl, y.jsonl]")
    command("test", "--ckpt_path=tiny", "--data.test=[y.jsonl, x.jsonl]", "--data.batch_size=3")
    first, second = runs("tiny-test")
    for metric in ("test/loss", "test/bits_per_byte", "test/x/loss", "test/y/bits_per_byte"):
        blocks, others = (read_examples(RunFolder(run), 6, metric) for run in (first, second))
        assert sum(blocks.sums) / sum(blocks.counts) == pytest.approx(curve(first, metric)[6])
        assert len(blocks.sums) >= 8 and blocks.sums == pytest.approx(others.sums, rel=1e-3)
    tokens = read_examples(RunFolder(first), 6, "test/x/loss").counts
    assert sum(tokens) == curve(first, "test/x/tokens")[6] and max(tokens) - min(tokens) <= 2


def test_each_of_a_few_conversations_is_a_block_wherever_it_was_packed(command):
    rows = [row | {"completion": "AB"[: 1 + row["number"] % 2]} for row in capitals(12, seed=1)]
    flags = [f"--data.val={write_rows('v.jsonl', rows)}", "--trainer.precision=32-true"]
    command("fit", *answering_experiment(), *flags)
    blocks = read_examples(RunFolder(only_run("tiny")), 6, "val/answer_loss")
    chats = [turns(row["prompt"], row["completion"]) for row in rows]
    losses = [total / count for total, count in zip(blocks.sums, blocks.counts, strict=True)]
    assert losses == pytest.approx(score(TrainedModel.load(Path("runs/tiny")), chats), abs=1e-4)
