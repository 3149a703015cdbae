import json
from pathlib import Path

import pytest

from lilm_lightning.data import IGNORE_INDEX, LilmDataModule

TEXT = " ".join(f"größe{number % 37}" for number in range(300)) + "\n"


@pytest.mark.parametrize("length", [3, 8, 9, 50])
@pytest.mark.parametrize("stride", [1, 3, 8])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_stride_scores_each_token_once_with_more_context(length, stride, ranks):
    content = bytes(range(48, 47 + length)) + b"\n"
    Path("a.txt").write_bytes(content)
    data = LilmDataModule(test="a.txt", seq_len=8, batch_size=2 * ranks, test_stride=stride)
    stream, scored, size = [256, *content], [], 0
    for batch in (b for rank in range(ranks) for b in data.eval_loader("test", rank, ranks)):
        size += batch["text_bytes"]
        for row, column in (batch["targets"] != IGNORE_INDEX).nonzero().tolist():
            position = stream.index(batch["targets"][row, column].item())
            context = batch["inputs"][row, : column + 1].tolist()
            assert context == stream[position - column - 1 : position]
            assert len(context) >= min(position, 8 - stride + 1)
            scored.append(position)
    assert sorted(scored) == list(range(1, length + 1))
    assert size == length


@pytest.mark.parametrize("validation", [{"val": "a.txt"}, {"val_fraction": 0.1}])
def test_the_text_fingerprint_follows_the_text_and_not_the_tokenizer(validation):
    def fingerprint(text, tokenizer):
        Path("a.txt").write_text(text, encoding="utf-8")
        data = LilmDataModule("a.txt", tokenizer=tokenizer, seq_len=8, **validation)
        data.prepare()
        return data.text_fingerprints()["val"]

    assert fingerprint(TEXT, "bytes") == fingerprint(TEXT, "bpe:280")
    assert fingerprint(TEXT, "bytes") != fingerprint(TEXT.replace("7", "8"), "bytes")


def test_the_hold_out_of_a_sampled_token_file_is_fingerprinted_whole():
    with Path("big.bin").open("wb") as file:
        file.truncate(2 * 260_000_000)

    def fingerprints():
        data = LilmDataModule("big.bin", seq_len=8, val_max_bytes=40_000)
        data.prepare()
        return data.fingerprints(), data.text_fingerprints()

    before = fingerprints()
    with Path("big.bin").open("r+b") as file:
        file.seek(-2 * 9000, 2)
        file.write(b"\7\0")
    after = fingerprints()
    assert after[0] == before[0] and after[1] != before[1]


def test_only_labelled_tokens_are_targets_in_training_and_in_validation():
    row = {"input_ids": [65, 66, 67, 68, 69, 70], "labels": [-100] * 4 + [69, 70]}
    Path("a.jsonl").write_text(f"{json.dumps(row)}\n" * 20)
    data = LilmDataModule("a.jsonl", "a.jsonl", seq_len=9, batch_size=6)
    shares = [data.train_batch(0, rank, 2) for rank in range(2)]
    targets = [t for b in shares for t in b["targets"].flatten().tolist() if t != IGNORE_INDEX]
    assert set(targets) == {69, 70}
    assert [batch["step_targets"] for batch in shares] == [len(targets)] * 2
    batches = list(data.eval_loader("val"))
    assert sum(int((batch["targets"] != IGNORE_INDEX).sum()) for batch in batches) == 40
    assert sum(batch["text_bytes"] for batch in batches) == 40
