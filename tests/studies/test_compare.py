"""Comparisons, mostly of run folders with chosen scores."""

import base64
import csv
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.studies.compare.results import whole_curves
from tests.processes import fit, lightning
from tests.records import curve, info, only_run

BASE = [2.00, 2.10, 2.20]


def record(name, losses, *, lr=0.1, steps=20, text="A", tokenizer="bytes", extra=None, **states):
    for seed, loss in enumerate(losses, 1):
        tags = {
            "command": states.get("command", "fit"),
            "model.parameters": "1000",
            "model.flops_per_token": "6000",
            "data.tokenizer.fingerprint": tokenizer,
            "data.val.fingerprint": json.dumps({"val": text + tokenizer}),
            "data.val.text_fingerprint": json.dumps({"val": text}),
        }
        settings = {"name": name, "seed_everything": seed, "model": {"optimizer": {"lr": lr}}}
        run = RunFolder.create(Path("runs"), RunInfo(name, tags=tags), settings)
        for step, height in ((steps // 2, 1), (steps, 0)):
            scores = {"val/loss": loss + height, "val/bits_per_byte": 5 - loss + height}
            speed = {"train/tokens": 100 * step, "perf/tokens_per_second": 50.0}
            run.metrics.append(step, scores | speed | dict.fromkeys(extra or (), loss))
        run.update(states.get(f"seed_{seed}", "FINISHED"))
        run.release()


@pytest.fixture
def compare(command):
    return lambda *words: json.loads(command("compare", *words, "--format=json").out)


def test_each_verdict_with_what_it_rests_on(compare):
    record("base", BASE)
    record("good", [1.90, 2.001, 2.099], lr=0.2)
    record("bad", [2.30, 2.401, 2.499], lr=0.3)
    record("noisy", [2.05, 2.08, 2.26], lr=0.4)
    record("once", [1.0], lr=0.5)
    rows = compare("base", "good", "bad", "noisy", "once")
    assert [row["verdict"] for row in rows] == ["baseline", "better", "worse", "unclear", "unclear"]
    good = rows[1]
    assert (good["mean"], good["difference"]) == pytest.approx((2.0, -0.1))
    assert good["mean_low"] < 2 < good["mean_high"]
    assert good["settings"] == {"model.optimizer.lr": 0.2}
    sizes = [good[key] for key in ("parameters", "tokens", "flops", "tokens_per_second")]
    assert sizes == [1000, 2000, 12_000_000, 50]
    assert rows[3]["seeds_needed"] > 3
    assert compare("base", "good", "--baseline=good")[1]["verdict"] == "worse"


def test_a_variant_that_failed_on_a_seed_cannot_win(compare):
    record("base", [*BASE, 2.3])
    record("risky", [1.0, 1.101, 1.199, 9], lr=0.2, seed_4="FAILED")
    risky = compare("base", "risky")[1]
    assert (risky["verdict"], risky["seeds"]) == ("unclear", 3)
    assert "seed 4 crashed" in risky["notes"][0]


def test_other_text_is_refused_and_other_budgets_are_pointed_out(compare, command):
    record("base", BASE)
    record("elsewhere", BASE, text="B")
    record("longer", BASE, lr=0.2, steps=40)
    assert "different text" in command("compare", "base", "elsewhere", code=1).err
    assert "2 times the tokens" in compare("base", "longer")[1]["notes"][-1]


def test_other_tokenizers_are_ranked_by_bits_per_byte(compare, command):
    record("base", BASE)
    record("bpe", [3.0, 3.101, 3.199], tokenizer="bpe")
    record("elsewhere", BASE, tokenizer="bpe", text="B")
    row = compare("base", "bpe")[1]
    assert (row["metric"], row["verdict"]) == ("val/bits_per_byte", "better")
    assert "per token" in command("compare", "base", "bpe", "--metric=val/loss", code=1).err
    assert "different text" in command("compare", "base", "elsewhere", code=1).err


def test_a_run_without_bits_per_byte_is_not_ranked(compare, command):
    record("base", BASE)
    for name in "lower", "folded":
        record(name, [1.0, 1.1, 1.2], tokenizer=name)
        for path in Path("runs", name).glob("*/metrics.jsonl"):
            path.write_text(path.read_text().replace("val/bits_per_byte", "val/perplexity"))
    row = compare("base", "lower")[1]
    assert row["verdict"] != "better" and "without val/bits_per_byte" in row["notes"][0]
    assert "has the metric val/bits_per_byte" in command("compare", "folded", "lower", code=1).err


def test_a_benchmarks_score_and_a_metric_of_unknown_direction(compare, command):
    extra = ["eval/blimp/acc", "own/thing"]
    record("base", BASE, extra=extra)
    record("more", [3.0, 3.101, 3.199], lr=0.2, extra=extra)
    assert compare("base", "more", "--metric=eval/blimp/acc")[1]["verdict"] == "better"
    assert "--better" in command("compare", "base", "more", "--metric=own/thing", code=1).err
    assert compare("base", "more", "--metric=own/thing", "--better=lower")[1]["verdict"] == "worse"
    record("edited", [1.0], lr=0.3, extra=[*extra, "eval/blimp/fingerprint"])
    refused = command("compare", "base", "edited", "--metric=eval/blimp/acc", code=1)
    assert "other questions" in refused.err
    assert "Did you mean more" in command("compare", "base", "mroe", code=1).err


def test_names_stay_text_in_every_format(command):
    names = ["=1+1", "<img src=x onerror=alert(1)> | $x^$ \x1b[0m"]
    for lr, name in enumerate(names):
        record(name, BASE, lr=lr)
    table, sheet, markdown = (
        command("compare", *names, f"--format={kind}", "--report=r.html").out
        for kind in ("table", "csv", "markdown")
    )
    assert "\x1b" not in table
    assert [row["variant"] for row in csv.DictReader(io.StringIO(sheet))] == ["'=1+1", names[1]]
    assert r"\<img src=x onerror=alert(1)\> \| " in markdown
    page = Path("r.html").read_text()
    assert "&lt;img src=x" in page
    (image,) = re.findall(r'<img [^>]*src="([^"]*)"', page)
    assert not re.search(r"<img src=x|<script|<link|https?:", page)
    drawn = list(ElementTree.fromstring(base64.b64decode(image.partition(",")[2])).itertext())
    assert {"tokens", "FLOPs", names[1].replace("\x1b", r"\x1b")} <= set(drawn)


def test_scored_checkpoints_keep_their_variant_and_seed(compare):
    Path("other.txt").write_text("import os\n" * 20)
    for name, lr in (("slow", 1e-5), ("fast", 0.01)):
        for seed in (1, 2):
            own = [f"--name={name}", f"--seed_everything={seed}", f"--model.optimizer.lr={lr}"]
            fit(*own, "--trainer.max_steps=3")
            lightning("test", "--ckpt_path=last", "--data.test=other.txt", "--trainer.logger=false")
    slow, fast = compare("slow-test", "fast-test")
    assert list(slow["scores"]) == list(fast["scores"]) == ["1", "2"]
    assert fast["metric"] == "test/loss" and fast["difference"] < 0


def test_a_run_that_only_scores_is_shown_without_a_rate(compare):
    record("trained", [2.0], lr=0.04)
    record("scored", [2.1], lr=0.001, command="validate")
    trained, scored = compare("trained", "scored")
    assert (trained["settings"], scored["settings"]) == ({"model.optimizer.lr": 0.04}, {})


def test_a_child_has_its_parents_curve_and_budget(compare):
    fit("--name=parent", "--trainer.max_steps=4", "--validate_every=2")
    parent = only_run("parent")
    flags = ["--ckpt_path", parent, "--name=child", "--trainer.max_steps=6", "--data.seq_len=32"]
    lightning("fit", *flags)
    child = only_run("child")
    price, lower_price = (
        int(info(run)["tags"]["model.flops_per_token"]) for run in (parent, child)
    )
    flops = 4 * 12 * 64 * price + 2 * 12 * 32 * lower_price
    logged = whole_curves(RunFolder(child))
    assert logged["train/loss"] == curve(parent) | curve(child)
    assert sorted(logged["val/loss"]) == [2, 4, 6]

    # As format 1 has them, without FLOPs, and somewhere else.
    for log in Path("runs").rglob("metrics.jsonl"):
        log.write_text(log.read_text().replace("train/flops", "own/flops"))
    Path("runs").rename("moved")
    (row,) = compare("moved/child")
    assert (row["tokens"], row["flops"]) == (4 * 12 * 64 + 2 * 12 * 32, flops)
    assert logged["train/flops"][6] == flops


def test_the_text_fingerprint_of_format_1_is_a_prefix_of_todays(compare):
    record("old", BASE, text="A")
    record("new", BASE, tokenizer="bpe", text="A-more")
    assert compare("old", "new")[1]["metric"] == "val/bits_per_byte"
