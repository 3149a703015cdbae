"""From cached conversations to batches."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch

from lilm_lightning.data import IGNORE_INDEX, LilmDataModule
from lilm_lightning.data.batches import conversation_rows
from lilm_lightning.data.batches.timeline import Stage
from lilm_lightning.data.read.source import named_sources
from lilm_lightning.errors import UserError
from tests.data.corpora import windows_per_epoch
from tests.dialogues import (
    answer_tokens,
    as_segment,
    chatml,
    random_dialogues,
    segments,
    write_dialogues,
)
from tests.texts import random_documents, write_documents

DIALOGUES = random_dialogues(60)


def one_pass(data):
    """With a batch size of 1."""
    return [s for step in range(windows_per_epoch(data)) for s in segments(data.train_batch(step))]


def held_out(data):
    return [segment for batch in data.eval_loader("val") for segment in segments(batch)]


def chats(dialogues=DIALOGUES, **options):
    defaults = {"seq_len": 256, "batch_size": 1}
    return LilmDataModule(write_dialogues("chats.jsonl", dialogues), **defaults | options)


@pytest.mark.parametrize("block", [100, 1 << 22])
def test_each_conversation_comes_once_whole_and_with_its_mask(block, monkeypatch):
    monkeypatch.setattr(conversation_rows, "_BLOCK_TOKENS", block)
    data = chats(val_fraction=0.1)
    train, val = one_pass(data), held_out(data)
    assert Counter(train + val) == Counter(map(as_segment, DIALOGUES))
    assert 4 <= len(val) <= 9
    packing = data.prepared.packings(data.timeline.stages[0])["chats"]
    assert packing.fill == sum(len(inputs) for inputs, _ in train) / packing.rows / 256 > 0.95
    assert not packing.losses()


def test_ranks_share_a_step_and_agree_on_its_scored_tokens():
    data = chats(batch_size=6)
    whole, shares = data.train_batch(1), [data.train_batch(1, rank, 3) for rank in range(3)]
    for key in ("inputs", "targets", "documents"):
        assert torch.equal(torch.cat([share[key] for share in shares]), whole[key])
    scored = (whole["targets"].flatten() != IGNORE_INDEX).nonzero().flatten()
    assert torch.equal(whole["scored"], scored)
    assert {share["step_targets"] for share in shares} == {len(scored)}


@pytest.mark.parametrize("count", [2, 3, 10, 60])
@pytest.mark.parametrize("copies", [1, 3])
def test_a_small_file_holds_out_whole_conversations_with_all_their_copies(count, copies):
    data = chats(DIALOGUES[:count] * copies)
    train, val = one_pass(data), held_out(data)
    assert train and val and not set(train) & set(val)
    assert Counter(train + val) == Counter(map(as_segment, DIALOGUES[:count] * copies))


def test_one_conversation_cannot_be_divided():
    with pytest.raises(UserError, match="too short to hold any of it out"):
        chats(DIALOGUES[:1] * 5).prepare("fit")


def test_the_hold_out_is_the_same_under_any_tokenizer_and_never_a_mere_prompt():
    unanswered = [[texts[0]] for texts in random_dialogues(200, seed=1)]
    plain, learnt = (chats(DIALOGUES + unanswered, tokenizer=t) for t in ("bytes", "bpe:300"))
    assert held_out(plain) and plain.prepared.history.held == learnt.prepared.history.held
    assert (
        "200 left out, with nothing to score"
        in plain.prepared.packings(plain.timeline.stages[0])["chats"].losses()
    )


LONG = {
    "fits": ["a" * 5, "b" * 5],
    "turns": ["c" * 5, "d" * 5, "e" * 5, "f" * 50],
    "answer": ["g" * 5, "h" * 200],
    "prompt": ["i" * 200, "j" * 5],
}


def test_long_conversations_are_cut_at_a_turn_where_one_fits_and_are_counted():
    data = chats(LONG.values(), seq_len=64, val_fraction=0)
    cut = tuple(side[:64] for side in as_segment(LONG["answer"]))
    expected = [as_segment(LONG["fits"]), as_segment(LONG["turns"][:2]), cut]
    assert sorted(one_pass(data)) == sorted(expected)
    longest = len(chatml(LONG["prompt"])[0]) - 1
    assert data.notes()[-1] == (
        "warning: chats: 1 cut after a turn; 1 cut inside the first answer; 1 left out, as no "
        f"answer starts within a row. A seq_len of {longest} would hold them all."
    )
    whole = chats(LONG.values(), seq_len=longest, val_fraction=0)
    assert sorted(one_pass(whole)) == sorted(map(as_segment, LONG.values()))


@pytest.mark.parametrize(("share", "count"), [(1, "32"), (0.25, "8"), (0.1, "3.2")])
def test_the_note_says_how_many_conversations_a_step_holds(share, count):
    """Four of them fill a row, and those that are left out do not count."""
    dialogues = [[f"{n:05}", "b" * 5] for n in range(40)] + [LONG["prompt"]] * 9
    sources = [{"path": write_dialogues("chats.jsonl", dialogues), "weight": share * 20}]
    if share < 1:
        text = write_documents("text.jsonl", random_documents(100))
        sources.append({"path": text, "weight": 20 - share * 20})
    seq_len = 4 * len(as_segment(dialogues[0])[0])
    data = LilmDataModule(sources, seq_len=seq_len, batch_size=8, val_fraction=0)
    data.prepare("fit")
    assert data.notes()[0].endswith(f"scored. A step holds about {count} of them.")


def test_empty_answers_are_counted():
    data = chats([["a", "", "b", "c"], ["d", ""], ["", "e"]], val_fraction=0)
    data.prepare("fit")
    assert data.notes()[-1] == "warning: chats: 2 empty answers, scored as a stop."


def test_a_source_of_which_nothing_fits_is_refused_with_the_length_it_needs():
    with pytest.raises(UserError, match=r"no answer that starts within 64 tokens.\n.*At 2\d\d"):
        chats([LONG["prompt"]], seq_len=64, val_fraction=0).prepare("fit")


@pytest.mark.parametrize(
    ("seq_len", "stride"), [(1, None), (40, None), (40, 40), (64, 7), (512, 9)]
)
@pytest.mark.parametrize("ranks", [1, 3])
def test_evaluation_scores_every_answer_token_once_at_any_length(seq_len, stride, ranks):
    dialogues = [*LONG.values(), *DIALOGUES[:5]]
    path = write_dialogues("t.jsonl", dialogues)
    data = LilmDataModule(test=path, seq_len=seq_len, test_stride=stride, batch_size=48)
    loaders = [data.eval_loader("test", rank, ranks) for rank in range(ranks)]
    assert len({len(loader) for loader in loaders}) == 1
    batches = [batch for loader in loaders for batch in loader]
    found = [segment for batch in batches for segment in segments(batch)]
    targets = Counter(token for _, targets in found for token in targets if token >= 0)
    assert targets == Counter(t for texts in dialogues for t in as_segment(texts)[1] if t >= 0)
    assert targets.total() == answer_tokens(dialogues)
    answers = sum(len(answer) for texts in dialogues for answer in texts[1::2])
    assert sum(batch["text_bytes"] for batch in batches) == answers
    for inputs, targets in found:
        assert all(t in (IGNORE_INDEX, i) for t, i in zip(targets, inputs[1:], strict=False))


@pytest.mark.parametrize("isolates", [None, True, False])
def test_plain_rows_of_a_mixture_stay_as_they_were(isolates):
    text = write_documents("a.jsonl", random_documents(80, words=6))
    sources = [
        {"path": text, "weight": 1},
        {"path": write_dialogues("c.jsonl", DIALOGUES), "weight": 1},
    ]
    batch = LilmDataModule(sources, seq_len=128, isolate_documents=isolates).train_batch(0)
    alone = LilmDataModule(text, seq_len=128, batch_size=4, val_max_bytes=2_000_000).train_batch(0)
    is_text = batch["sources"] == 0
    assert "documents" not in alone and "scored" not in alone
    assert all(torch.equal(batch[key][is_text], alone[key]) for key in ("inputs", "targets"))
    if isolates is False:
        assert "documents" not in batch
    else:
        starts = batch["documents"][is_text].diff() != 0
        assert torch.equal(starts, (alone["inputs"][:, 1:] == 256) & bool(isolates))


def test_an_end_of_text_inside_a_conversation_does_not_divide_it():
    Path("t.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    data = chats(chat_template="t.jinja", val_fraction=0.2)
    assert data.tokenizer.vocab_size == 257
    assert len(one_pass(data)) + len(val := held_out(data)) == len(DIALOGUES)
    # Nor in the copy of the hold-out that a checkpoint carries.
    child = LilmDataModule(write_dialogues("one.jsonl", [["x", "y"]]), chat_template="t.jinja")
    child.resume_from(data.history_at(3))
    assert sorted(held_out(child)) == sorted(val)


def test_labelled_ids_are_packed_and_may_start_with_a_target():
    rows = [
        {"input_ids": [1, 2, 3], "labels": [-100, 2, 3]},
        {"input_ids": [4, 5, 6], "labels": [4, 5, -100]},
    ]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = LilmDataModule("a.jsonl", seq_len=8, batch_size=1, val_fraction=0)
    assert sorted(one_pass(data)) == [((1, 2), (2, 3)), ((256, 4), (4, 5))]
    assert data.tokenizer.chat is None


def test_a_later_stage_holds_out_only_what_no_earlier_one_trains_on():
    def stage(number, path):
        train = named_sources(path, "train")
        return Stage(f"s{number}", 5 * number, 5 * number + 5, train, 256, 1, None)

    text = write_documents("a.jsonl", random_documents(80))
    more = random_dialogues(60, seed=2)
    paths = [
        text,
        write_dialogues("b.jsonl", DIALOGUES),
        write_dialogues("c.jsonl", DIALOGUES + more),
    ]
    data = LilmDataModule(text, seq_len=256, batch_size=1, val_fraction=0.1)
    data.use_stages([stage(*entry) for entry in enumerate(paths)])
    data.prepare("fit")
    assert [list(data.later_loaders(n, is_fitting=True)) for n in (5, 6, 11)] == [
        [],
        ["b"],
        ["b", "c"],
    ]
    loaders = data.later_loaders(15, is_fitting=True).values()
    val = {segment for loader in loaders for batch in loader for segment in segments(batch)}
    trained = set()
    for name in "bc":
        rows = conversation_rows.training_rows(data.prepared.train[name], 256)
        for row in range(len(rows)):
            trained |= {tuple(rows.text.read(a, b - 1)) for a, b, *_ in rows.spans_of(row)}
    assert len(val) + len(trained) == 120 and not trained & {inputs for inputs, _ in val}
    plain = LilmDataModule(text, seq_len=256, batch_size=1, val_fraction=0.1)
    plain.prepare("fit")
    assert data.history_at(5) == plain.history_at(5)


def test_each_of_many_sources_is_packed_once(monkeypatch):
    sources = [write_dialogues(f"{n}.jsonl", random_dialogues(4, n)) for n in range(70)]
    data = LilmDataModule(sources, seq_len=256, batch_size=70, val_fraction=0)
    data.prepare("fit")
    monkeypatch.setattr(conversation_rows, "assign_rows", None)
    assert len(data.train_batch(0)["inputs"]) == 70
