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


@pytest.mark.parametrize("validation", [{"val": "b.txt"}, {"val_fraction": 0.1}])
def test_the_text_fingerprint_follows_the_text_and_not_the_tokenizer(validation):
    def fingerprint(text, tokenizer):
        for name in ("a.txt", "b.txt"):
            Path(name).write_text(text, encoding="utf-8")
        data = LilmDataModule("a.txt", tokenizer=tokenizer, seq_len=8, **validation)
        data.prepare()
        return data.text_fingerprints()["val"]

    assert fingerprint(TEXT, "bytes") == fingerprint(TEXT, "bpe:280")
    assert fingerprint(TEXT, "bytes") != fingerprint(TEXT.replace("7", "8"), "bytes")
