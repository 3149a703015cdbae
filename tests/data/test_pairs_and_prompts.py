"""Preference pairs and prompts, as people publish them, and the rows and hold-outs they give."""

import json
from pathlib import Path

import pandas as pd
import pytest

from lilm_lightning import LilmDataModule
from lilm_lightning.data.batches.selection import StoredSelection
from lilm_lightning.errors import UserError
from lilm_lightning.release import TrainedModel
from tests.chats import spelt, turns
from tests.processes import lightning
from tests.records import curve, only_run
from tests.scorers import TEMPLATE, capitals, write_rows
from tests.teaching import objective, objective_flags, pairs, prompts, teaching_experiment

ASKED, GOOD, BAD = "The sky is", "blue.", "green!"
WHOLE = {"chosen": turns(ASKED, GOOD), "rejected": turns(ASKED, BAD)}
ANSWERS = {side: said[1:] for side, said in WHOLE.items()}
TEXTS = {"chosen": GOOD, "rejected": BAD}
PAIRS = {
    "texts": {"prompt": ASKED, **TEXTS},
    "turns": {"prompt": turns(ASKED), **ANSWERS},
    "a text and turns": {"prompt": ASKED, **ANSWERS},
    "turns and texts": {"prompt": turns(ASKED), **TEXTS},
    "implied turns": WHOLE,
    "a repeated prompt": {"prompt": ASKED, **WHOLE, "score_chosen": 9.0},
    "repeated turns": {"prompt": turns(ASKED), **WHOLE},
    "implied texts": {side: f"{ASKED} {text}" for side, text in TEXTS.items()},
    "spelt-out turns": {s: f"\n\nHuman: {ASKED}\n\nAssistant: {t}" for s, t in TEXTS.items()},
    "orca": {"system": "", "question": ASKED, **TEXTS},
    "alpaca": {"instruction": ASKED, "input": "", **TEXTS},
    "capitals": {"Prompt": ASKED, "Chosen": GOOD, "Rejected": BAD},
    "responses": {"instruction": ASKED, "chosen_response": GOOD, "rejected_response": BAD},
}
#: These are conversations too.
NAMED_PAIRS = {
    "ultrafeedback": {"prompt": ASKED, **WHOLE, "messages": WHOLE["chosen"]},
    "sharegpt": {"conversations": [{"from": "human", "value": ASKED}]}
    | {side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
}


def reading(reads, source, **settings):
    Path("plain.jinja").write_text(TEMPLATE)
    usual = {"val_fraction": 0, "seq_len": 64, "batch_size": 1, "chat_template": "plain.jinja"}
    data = LilmDataModule(source, **usual | settings)
    data.read_as(reads)
    return data


def sequences(data, step=0):
    """Each sequence of a batch of pairs, as its text and the text of its targets."""
    batch, found = data.train_batch(step), []
    for inputs, targets, documents in zip(
        *map(batch.get, ("inputs", "targets", "documents")), strict=True
    ):
        for number in documents[targets >= 0].unique():
            own = documents == number
            texts = inputs[own], targets[own & (targets >= 0)]
            found.append(tuple(spelt(data.tokenizer, ids) for ids in texts))
    return found


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("name", PAIRS | NAMED_PAIRS)
def test_every_published_form_gives_the_same_pair(name, suffix):
    table, path = pd.DataFrame([(PAIRS | NAMED_PAIRS)[name]]), f"pairs.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    if name in NAMED_PAIRS:
        with pytest.raises(UserError, match=r"`form(: pairs`|` to pairs)"):
            reading("pairs", path).prepare()
    data = reading("pairs", {"path": path, "form": "pairs" if name in NAMED_PAIRS else None})
    assert sequences(data) == [(f"{ASKED}<|end|>{text}", f"{text}<|end|>") for text in (GOOD, BAD)]


def test_only_the_last_answer_is_scored_and_what_cannot_be_a_pair_is_counted():
    rows = [
        {"chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "b", "c", "e")},
        {"chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "other", "c", "e")},
        {"chosen": turns("long", "f" * 30), "rejected": turns("long", "g" * 30)},
    ]
    data = reading("pairs", write_rows("pairs.jsonl", rows))
    assert [targets for _, targets in sequences(data)] == ["d<|end|>", "e<|end|>"]
    notes = " ".join(data.notes())
    assert "1 pair in 1 row" in notes and "A seq_len of 70 would" in notes
    assert f"A step holds about {data.batch_size} of them." in notes
    assert "1 left out, as both sides must fit" in notes and "1 left out, as the sides'" in notes


def test_an_epoch_has_each_pair_once_with_its_sides_together():
    rows = pairs(50)
    data = reading("pairs", write_rows("pairs.jsonl", rows))
    found = [each for step in range(data.steps_for_epochs(1)) for each in sequences(data, step)]
    read = [(a[0], b[0]) for a, b in zip(found[::2], found[1::2], strict=True)]
    wanted = [tuple(f"{r['prompt']}<|end|>{r[side]}" for side in TEXTS) for r in rows]
    assert sorted(read) == sorted(wanted) and data.steps_for_epochs(1) < 25


@pytest.mark.parametrize(
    ("rows", "reads", "complaint"),
    [
        ([{"chosen": "Yes.", "rejected": "No."}], "pairs", "line 1: the pair has no prompt"),
        ([{"chosen": turns("a"), "rejected": turns("a", "b")}], "pairs", "`chosen` does not end"),
        ([PAIRS["texts"] | {"rejected": None}], "pairs", "line 1: `rejected` holds null"),
        ([PAIRS["texts"], {"prompt": "a", "chosen": "b"}], "pairs", "line 2: its columns"),
        ([PAIRS["texts"] | {"chosen": "b" * 70}], "pairs", "no pair that fits"),
        ([PAIRS["texts"]], "tokens", "holds pairs.*\n.*DPO"),
        (capitals(3), "pairs", "not read as pairs"),
        (prompts(3), "tokens", "holds prompts.*\n.*GRPO.*prompt-completion"),
        ([*capitals(2), *prompts(1)], "tokens", "line 3: its columns are those of prompts"),
        ([{"text": "Some words. " * 9}], "prompts", "plain text"),
        ([{"prompt": turns("a", "b")}], "prompts", "ends with an answer"),
        ([{"messages": turns("a")}], "prompts", "form: prompts"),
    ],
)
def test_what_an_objective_cannot_read_is_refused(rows, reads, complaint):
    with pytest.raises(UserError, match=complaint):
        reading(reads, write_rows("rows.jsonl", rows)).prepare()


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"prompt": ASKED, "target": 7, "label": 0}, {}, None),
        ({"prompt": turns(ASKED), "solution": [1, 2]}, {}, None),
        ({"messages": turns(ASKED)}, {"form": "prompts"}, None),
        ({"problem": ASKED, "answer": "7"}, {"form": "prompts"}, None),
        ({"say": ASKED}, {"form": "prompts", "column": "say"}, None),
        ({"prompt": ASKED, "answer": "7", "city": "Oslo"}, {}, "7"),
        (PAIRS["texts"], {}, GOOD),
    ],
)
def test_a_prompt_comes_with_all_its_columns(row, options, expected):
    data = reading("prompts", {"path": write_rows("rows.jsonl", [row]), **options})
    (prompt,) = data.train_batch(0)["prompts"]
    assert spelt(data.tokenizer, prompt.ids) == f"{ASKED}<|end|>"
    assert (prompt.columns, prompt.expected) == (row, expected)
    assert prompt.place.endswith("rows.jsonl, line 1")


def test_equal_prompts_keep_their_own_columns_and_a_long_one_is_left_out():
    rows = [{"prompt": "Guess." if n else "long" * 20, "number": n} for n in range(7)]
    data = reading("prompts", write_rows("rows.jsonl", rows), batch_size=6)
    shares = [data.train_batch(0, rank, 2)["prompts"] for rank in range(2)]
    assert [prompt.row for share in shares for prompt in share] == list(range(6))
    assert {prompt.columns["number"] for share in shares for prompt in share} == set(range(1, 7))
    assert "1 left out" in " ".join(data.notes())


def test_the_pairs_of_a_prompt_are_held_out_together():
    rows = [row | {"chosen": answer} for row in pairs(40) for answer in ("one", "two", "three")]
    data = reading("pairs", write_rows("pairs.jsonl", rows), val_fraction=0.1)
    steps = range(data.steps_for_epochs(1))
    trained = {text.split("<")[0] for step in steps for text, _ in sequences(data, step)}
    held = data.prepared.split("val")["pairs"]
    text = spelt(data.tokenizer, held.read(0, len(held)))
    assert 30 < len(trained) < 40 and not any(f">{prompt}<" in text for prompt in trained)


@pytest.mark.parametrize("how", ["stage", "init_from"])
@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_a_prompt_that_was_held_out_with_another_answer_is_not_trained_on(name, how, command):
    flags = teaching_experiment()
    worded = [row | {"completion": f"It is {row['letter']}."} for row in capitals(120)]
    first = [*flags, f"--data.train={write_rows('worded.jsonl', worded)}"]
    if how == "stage":
        flags = [
            *first,
            "--stages.one.steps=1",
            "--stages.two.steps=1",
            *objective_flags(name, "two"),
        ]
    else:
        command("fit", *first, "--trainer.max_steps=1", "--name=first")
        flags += ["--model.init_from=first", "--trainer.max_steps=1", *objective_flags(name)]
    size = "--stages.two.data.batch_size" if how == "stage" else "--data.batch_size"
    command("fit", *flags, f"{size}=120")
    shown = command("inspect", "--ckpt_path=tiny", f"--step={1 + (how == 'stage')}").out
    trained = {row["prompt"] for row in worded if f"| {row['prompt']}<" in shown}
    data = reading("tokens", "worded.jsonl", val_fraction=0.1, seq_len=48)
    held = data.prepared.split("val")["worded"]
    text = spelt(data.tokenizer, held.read(0, len(held)))
    asked = {row["prompt"] for row in worded if f">{row['prompt']}<" in text}
    assert len(asked) > 5 and len(trained) > 90 and not asked & trained
    # Nor is a prompt held out whose answer has been taught.
    assert len(asked | trained) == 120


def test_prompts_are_scored_only_where_that_is_meant(command):
    flags = teaching_experiment()
    command("fit", *flags, "--data.train=capitals.jsonl")
    test = ["test", "--ckpt_path=tiny"]
    assert "without answers" in command(*test, "--data.test=prompts.jsonl", code=1).err
    named = json.dumps({"path": write_rows("new.jsonl", prompts(5, seed=3)), "form": "prompts"})
    command(*test, f"--data.test={named}", "--evaluate.answers=rewards.letters")
    assert curve(only_run("tiny-test"), "test/answers") == {6: 5}
    brief = objective("GRPO", reward="rewards.letters", max_new_tokens=3)
    lightning(
        "fit", *flags, "--data.train=prompts.jsonl", "--data.val=new.jsonl", brief, "--name=rl"
    )
    command("validate", "--ckpt_path=rl")
    assert curve(only_run("rl-validate"), "val/loss") == curve(only_run("rl"), "val/loss")


def inspected_prompts(command, name, step):
    shown = command("inspect", f"--ckpt_path={name}", f"--step={step}").out
    return {row["prompt"] for row in capitals(120) if f"| {row['prompt']}<" in shown}


def held_out_prompts(name):
    trained = TrainedModel.load(name)
    history, tokenizer = trained.checkpoint.history, trained.tokenizer
    texts = [StoredSelection(text, tokenizer) for text in history.hold_out + history.later_hold_out]
    text = "".join(spelt(tokenizer, text.read(0, len(text))) for text in texts)
    return {row["prompt"] for row in capitals(120) if f">{row['prompt']}<" in text}


def test_a_prompt_with_several_answers_is_on_one_side_under_a_reward(command):
    rows = [row | {"completion": answer} for row in capitals(120) for answer in "xyz"]
    flags = [*teaching_experiment(), f"--data.train={write_rows('many.jsonl', rows)}"]
    brief = objective("GRPO", reward="rewards.letters", group_size=2, max_new_tokens=1)
    command("fit", *flags, brief, "--data.batch_size=360", "--trainer.max_steps=1")
    held, trained = held_out_prompts("tiny"), inspected_prompts(command, "tiny", 1)
    assert held and not held & trained and len(held | trained) == 120


def test_conversations_after_preferences_keep_to_their_hold_out(command):
    worded = [row | {"completion": f"It is {row['letter']}."} for row in capitals(120)]
    flags = [*teaching_experiment(), "--data.batch_size=120", "--trainer.max_steps=1"]
    command("fit", *flags, *objective_flags("dpo"), "--name=first")
    later = [f"--data.train={write_rows('worded.jsonl', worded)}", "--model.init_from=first"]
    command("fit", *flags, *later)
    assert held_out_prompts("tiny") == held_out_prompts("first")
    assert not held_out_prompts("first") & inspected_prompts(command, "tiny", 1)


def test_what_the_first_weights_have_read_is_not_held_out_or_else_that_is_said(command):
    flags = [*teaching_experiment(), "--data.batch_size=120", "--trainer.max_steps=1"]
    half = [row | {"completion": f"It is {row['letter']}."} for row in capitals(120)[::2]]
    command("fit", *flags, f"--data.train={write_rows('half.jsonl', half)}", "--name=first")
    later = [*flags, *objective_flags("dpo"), "--model.init_from=first"]
    assert "not at hand" not in command("fit", *later).err
    assert not held_out_prompts("tiny") & inspected_prompts(command, "first", 1)
    assert "nothing to score" not in command("validate", "--ckpt_path=tiny").err
    Path("half.jsonl").unlink()
    assert "not at hand" in command("fit", *later, "--name=blind").err
