"""Columns that say which of a row's token ids are targets."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from lilm_lightning.data import LilmDataModule, Source
from lilm_lightning.data.tokens import migrate
from lilm_lightning.data.tokens.preparation import prepare_corpus
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from tests.data.corpora import EOT, write

NO = -100


def table(name, rows):
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    elif name.endswith("csv"):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        write(name, "".join(json.dumps(row) + "\n" for row in rows))
    return name


def prepared(path, **options):
    return prepare_corpus("a", Source(path, **options), "train", ByteTokenizer())


def targets(corpus):
    everything = 0, len(corpus.stream)
    return corpus.stream.read(*everything)[corpus.stream.loss_mask(*everything)].tolist()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_exactly_the_labelled_tokens_are_targets(name, small_shards):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [1, 2, 3]},
        {"input_ids": [EOT, 4, 5, EOT], "labels": [NO, NO, 5, EOT]},
        {"input_ids": [6, 7, EOT], "labels": [NO, 7, NO]},
        {"input_ids": [8, 9, EOT], "labels": [NO, NO, EOT]},
    ]
    corpus = prepared(table(name, rows * 100))
    assert corpus.has_labels and len(corpus.stream.files) > 1
    assert targets(corpus) == [1, 2, 3, 5, EOT, 7, EOT] * 100
    assert corpus.is_conversations
    assert targets(prepared(name, max_tokens=11)) == [1, 2, 3, 5, EOT]  # whole rows only


@pytest.mark.parametrize("mask", ["loss_mask", "completion_mask", "assistant_masks"])
def test_masks_labels_and_padding_all_count(mask):
    row = {"input_ids": [0, 1, 2, 3, 4], "attention_mask": [0, 1, 1, 1, 1], mask: [1, 0, 1, 1, 1]}
    assert targets(prepared(table("a.jsonl", [row]))) == [2, 3, 4]
    corpus = prepared(table("b.jsonl", [row | {"labels": [0, 1, 2, NO, 4]}]))
    assert (targets(corpus), len(corpus.stream)) == ([2, 4], 5)


def test_only_labels_that_hide_something_change_the_fingerprint():
    def fingerprint(**columns):
        return prepared(table("a.jsonl", [{"input_ids": [1, 2, EOT], **columns}])).fingerprint

    assert fingerprint() == fingerprint(labels=[1, 2, EOT]) == fingerprint(labels=3)
    assert len({fingerprint(), *(fingerprint(labels=[a, NO, EOT]) for a in (1, NO))}) == 3


def test_a_column_goes_with_the_labels_of_its_own_name():
    row = {"chosen_input_ids": [1, 2, 3], "chosen_labels": [NO, NO, 3], "rejected_labels": [7]}
    assert targets(prepared(table("a.parquet", [row]), column="chosen_input_ids")) == [3]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_text_beside_labelled_ids_needs_a_choice(name):
    table(name, [{"text": "abc", "input_ids": [97, 98, 99], "labels": [NO, NO, 99]}])
    with pytest.raises(UserError, match=r"both text and token ids.*`column`"):
        prepared(name)
    assert targets(prepared(name, column="input_ids")) == [99]
    assert targets(prepared(name, column="text")) == [EOT, 97, 98, 99]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": [2, 3, NO]}, "line 1: labels has 2 at position 0.*shifted"),
        ({"labels": [1, -1, 3]}, "line 1: labels has -1 at position 1"),
        ({"labels": [1, 2]}, "line 1: labels has 2 values, but input_ids has 3"),
        ({"attention_mask": [1]}, "line 1: attention_mask has 1 values"),
        ({"loss_weights": [0, 0.5, 1]}, "line 1: loss_weights may hold only 0 and 1"),
        ({"labels": [NO, NO, NO]}, "no token to predict"),
    ],
)
def test_labels_that_cannot_be_followed_are_refused(columns, message):
    with pytest.raises(UserError, match=f"a.jsonl.*{message}"):
        prepared(table("a.jsonl", [{"input_ids": [1, 2, 3], **columns}]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("column", ["input_ids", "labels", "attention_mask", "loss_mask"])
@pytest.mark.parametrize("text", ["[1, 1, 1]", "1 1 1"])
def test_a_list_stored_as_text_is_refused(name, column, text):
    with pytest.raises(UserError, match=f"{name}, .* 1: {column} is the text .*list of numbers"):
        prepared(table(name, [{"input_ids": [1, 1, 1], column: text}]))


def test_a_class_written_as_text_is_no_list_of_labels():
    rows = [{"input_ids": [1, 2], "label": label} for label in ("3", "spam", "[none]")]
    assert not prepared(table("a.jsonl", rows)).has_labels
    assert prepared(table("b.jsonl", [{"text": "a", "labels": "[1, 2]"}])).is_text
    assert prepared(table("c.jsonl", [{"text": "a", "input_ids": "[97]", "label": 1}])).is_text


@pytest.mark.parametrize(
    ("rows", "ids"),
    [
        ([{"input_ids": "[7]"}], b"[7]"),
        ([{"input_ids": [1, 2], "labels": "[-100, 2]", "attention_mask": "[1, 0]"}], [1, 2]),
        ([{"text": "ab"}, {"text": None, "prompt": "q", "completion": "a"}], b"ab"),
    ],
)
def test_a_run_of_the_first_format_goes_on_with_rows_that_are_now_refused(rows, ids):
    source, notes = Source(table("a.jsonl", rows)), []
    data = LilmDataModule(train=source)
    migrate.read_as_format_1(data.prepared)
    expected = data.prepared.corpus("train", "a").fingerprint
    corpus = prepare_corpus("a", source, "train", ByteTokenizer(), expected, notes)
    assert corpus.stream.read(0, len(corpus.stream)).tolist() == [EOT, *ids]
    assert "is misread, as it was when the run began" in notes[0]


def test_a_lost_mask_is_made_again():
    table("a.jsonl", [{"input_ids": [1, 2, 3], "labels": [NO, NO, 3]}])
    Path(prepared("a.jsonl").stream.files[0].mask.path).unlink()
    assert targets(prepared("a.jsonl")) == [3]


def test_a_run_that_began_under_the_second_readers_keeps_its_tokens():
    ids = table("a.jsonl", [{"input_ids": [EOT, 1, 2], "labels": [NO, NO, 2]}])
    then = prepared(table("b.jsonl", [{"input_ids": [1, 2], "labels": [NO, 2]}]))
    assert prepared(ids).stream.read(0, 4).tolist() == [EOT, EOT, 1, 2]
    again = prepare_corpus("a", Source(ids), "train", ByteTokenizer(), then.fingerprint)
    assert again.stream.read(0, len(again.stream)).tolist() == [EOT, 1, 2]
    assert again.fingerprint == then.fingerprint
