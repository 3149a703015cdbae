"""The race's options, where they meet resuming, sharding and a chat stage."""

from pathlib import Path

import numpy as np
import pytest

from lilm_lightning import LilmDataModule
from tests.dialogues import random_dialogues, write_dialogues
from tests.processes import EXACT, callback, fit, fit_on
from tests.records import assert_agree, assert_identical, curve, only_run
from tests.texts import RACE_OPTIONS, random_documents, tiny_experiment

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SAME = [*EXACT, *RACE_OPTIONS, "--model.optimizer.lr=0.01"]


def test_a_resume_is_bit_identical_through_a_chat_stage():
    chats = write_dialogues("chats.jsonl", random_dialogues(60, most_turns=1, most_words=2))
    stages = f"--stages={{text: {{steps: 3}}, chat: {{steps: 4, data.train: {chats}}}}}"
    same = [*SAME, stages, "--data.seq_len=64", "--model.config.max_seq_len=64"]
    fit(*same, "--name=whole")
    for step in (2, 5):
        fit(*same, "--ckpt_path=last", callback("Signal", step=step), code=143)
    fit(*same, "--ckpt_path=last")
    assert_identical(only_run(), only_run("whole"))


def test_scaled_rates_on_other_weights_are_warned_of(command):
    def warns(name, *flags):
        quick = [tiny_experiment(), "--trainer.max_steps=1", f"--name={name}"]
        return "far too high" in "".join(command("fit", *quick, *flags))

    muon, init = "--model.optimizer=ScaledMuon", "--model.config.init=scaled"
    assert warns("fixed", muon)
    assert warns("from-fixed", muon, init, "--model.init_from=fixed")
    assert not warns("scaled", muon, init)
    assert not warns("tuned", "--model.init_from=scaled")
    assert not warns("tuned-again", muon, "--model.init_from=tuned")


@pytest.mark.slow
def test_sharding_gives_the_same_losses():
    same = [*SAME, "--trainer.max_steps=6", "--data.micro_batch_size=3"]
    fit(*same)
    for precision, tolerance in (("32-true", 1e-3), ("bf16-mixed", 0.02)):
        fit_on("fsdp", 2, *same, f"--name={precision}", f"--trainer.precision={precision}")
        assert_agree(only_run(precision), only_run(), tolerance)


@pytest.mark.parametrize("overlay", [[], [f"--config={EXPERIMENTS}/race-portable.yaml"]])
def test_the_shipped_recipes_take_token_files(overlay, command):
    tokenizer = LilmDataModule(tokenizer="bytes").tokenizer
    Path("tokenizer.json").write_text(tokenizer.to_json())
    for seed, name in enumerate(("train", "val")):
        ids = [token for text in random_documents(20, seed) for token in (*text.encode(), 256)]
        np.array(ids, "<u2").tofile(f"{name}.bin")
    data = ["--data.train=train.bin", "--data.val=val.bin", "--data.tokenizer=tokenizer.json"]
    quick = ["--trainer.max_steps=12", "--data.batch_size=1", "--model.compile=false"]
    quick += ["--trainer.precision=32-true", "--trainer.logger=false", "--name=race"]
    command("fit", f"--config={EXPERIMENTS}/race.yaml", *overlay, *data, *quick)
    assert curve(only_run("race"), "val/loss")[12] < curve(only_run("race"))[1] - 1
    planned = command("plan", "--ckpt_path=race").out
    assert ("bigram_rows" in planned) != bool(overlay)
