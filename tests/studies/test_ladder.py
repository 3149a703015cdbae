"""Studies with a ladder: real sweeps, and comparisons of run folders with chosen scores."""

import base64
import csv
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import ladder_statistics as simulation
from lilm_lightning.errors import UserError
from lilm_lightning.runs.run_folder import RunFolder, RunInfo
from lilm_lightning.studies.compare.scaling import trend
from lilm_lightning.studies.compare.statistics import Error
from lilm_lightning.studies.sweep.local import LocalRunner
from lilm_lightning.studies.sweep.study_file import read_study, without_secrets
from lilm_lightning.studies.sweep.study_folder import Entry, Index, StudyFolder, VariantEntries
from lilm_lightning.studies.sweep.sweeper import Sweep
from lilm_lightning.studies.sweep.variants import VariantChecker
from tests.studies.sweeps import LR, probe, steps_taken, trained, write

WIDTH = "model.config.n_embd"


def checked(**study):
    write(**study)
    parsed = read_study(Path("s.yaml"))
    checker = VariantChecker(parsed, LocalRunner(1).admit)
    return {variant.name: checker.get(variant, {}) for variant in parsed.variants}


def test_each_rung_has_its_own_shape_length_and_budget():
    found = checked(
        settings={"trainer.max_steps": -1, "tokens_per_parameter": 1, "model.config.n_layer": 2},
        ladder=[1, 2],
        variants={"plain": {}, "tied": {"model.config.tie_embeddings": True}},
        equal="tokens",
    )
    assert list(found) == [f"{name} at size {n}" for n in (1, 2) for name in ("plain", "tied")]
    for size in (1, 2):
        plain, tied = found[f"plain at size {size}"], found[f"tied at size {size}"]
        assert (plain.resolved[WIDTH], plain.resolved["model.config.n_layer"]) == (64 * size, 2)
        assert (
            tied.training.steps
            == plain.training.steps
            == round(plain.experiment.facts.parameters / (12 * 64))
        )
        assert tied.experiment.facts.parameters < plain.experiment.facts.parameters


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"ladder": 4}, "Give sizes"),
        ({"ladder": []}, "Give sizes"),
        ({"ladder": [1, 2.5]}, "Give sizes"),
        ({"ladder": [1, 1]}, "two variants are named base at size 1"),
        ({"ladder": [0]}, "base at size 0: size is 0"),
        ({"ladder": {True: {}}}, "in quotes"),
        ({"ladder": {"a": {"tune": False}}}, "a is the first"),
        ({"ladder": {"a": {"tune": [1]}}}, "tune is"),
        ({"ladder": {"a": {"name": "x"}}}, "the study sets name"),
        ({"ladder": {"a": {WIDTH: 16}}, "variants": {"a": {WIDTH: 8}}}, "also sets or tunes"),
        ({"ladder": [1], "settings": {"size": 2}}, "gives every run its size"),
        (
            {"ladder": [1, 2], "variants": {"a": {WIDTH: 8, "model.config.n_layer": 1}}},
            "same experiment at size 1 and at size 2",
        ),
    ],
)
def test_a_ladder_that_makes_no_sense_is_refused(study, message):
    write(**study)
    with pytest.raises(UserError, match=message):
        Sweep(read_study(Path("s.yaml")), LocalRunner(1))


def test_a_rung_can_set_replace_or_take_over_what_is_tuned():
    ladder = {"a": {}, "b": {"tune": {LR: [3, 4]}}, "c": {"tune": False}, "d": {LR: 5}}
    write(ladder=ladder, tune={LR: [1, 2]}, variants={"v": {}})
    found = [(v.space.get(LR), v.tuned_at) for v in read_study(Path("s.yaml")).variants]
    assert found == [([1, 2], ""), ([3, 4], ""), ([3, 4], "b"), (None, "")]


def test_a_rung_keeps_its_secret():
    ladder = {"a": probe("Puppet", api_key="hunter2")}
    assert "hunter2" not in str(without_secrets({"ladder": ladder}))


@pytest.mark.slow
def test_a_tuned_ladder_survives_a_crash_and_grows_without_repeating_a_run(sweep, command):
    study = {"seeds": [1], "settings": probe("Puppet"), "variants": {"v": {}}}
    study["tune"] = {LR: [1e-5, 0.01]}
    write(**study)
    sweep()
    before, _ = trained(), steps_taken()

    write(**study, ladder={"small": {}, "large": {WIDTH: 48, "tune": False}})
    assert "as tuned at small\nIn all, 4 runs" in sweep("--check").out
    Path("v-at-large-seed-1.6").write_text("crash")
    assert "v at large: seed 1 crashed" in sweep(code=1).out
    Path("v-at-large-seed-1.6").unlink()
    assert "v at large: chose lr=0.01" in sweep().err
    assert before.items() < trained().items() and set(steps_taken()) == {"v-at-large-seed-1"}

    small, large = json.loads(command("compare", "s", "--format=json").out)
    assert (small["rung"], large["rung"], large["variant"]) == ("small", "large", "v")
    run = RunFolder(Path(large["runs"]["1"]))
    assert run.settings()["model"]["optimizer"]["init_args"]["lr"] == 0.01
    assert run.info().tags["study.rung"] == "large"
    assert "v at large" in command("compare", large["runs"]["1"], small["runs"]["1"]).out


@pytest.mark.slow
def test_rungs_of_more_tokens_branch_from_the_shorter_ones(sweep):
    stages = {"main": {"steps": 4}, "decay": {"steps": 2, "model.schedule": "Cosine"}}
    schedule = {"class_path": "WarmupStableDecay", "warmup_steps": 1, "decay_fraction": 0}
    settings = probe("Puppet") | {"model.schedule": schedule, "stages": stages}
    write([1], settings, ladder={"long": {"stages.main.steps": 8}, "short": {}})
    assert re.search(r"^short +base .*\nlong +base ", sweep().out, re.MULTILINE)
    assert steps_taken() == {"base-at-short-seed-1": 6, "base-at-long-seed-1": 6}


def law(rung):
    return 2 + 2 * 8.0 ** (-0.2 * rung)


def record_ladder(variants, rungs=(0, 1, 2), *, costs=None, failed=()):
    """`variants` gives each one's true loss at a rung. FLOPs grow eightfold from rung to rung."""
    folder, random, entries = StudyFolder(Path("runs/studies/s")), np.random.default_rng(0), []

    def entry(title, seed, loss, flops, choice, version):
        path = f"{title}-{version}/run-seed-{seed}"
        tags = {"command": "fit", "study.run": "s", "model.parameters": "1000"}
        tags["data.epochs.web"] = f"{0.1 * (flops / 1e12) ** 0.5:.4g}"
        info = RunInfo(Path(path).name, tags=tags)
        run = RunFolder.create((folder.path / path).parent, info, {"seed_everything": seed})
        run.metrics.append(9, {"val/loss": loss, "train/tokens": 9.0, "train/flops": flops})
        run.update("FAILED" if (title, seed) in failed else "FINISHED")
        run.release()
        return Entry(seed, path, {}, choice)

    for rung in rungs:
        for name, truth in variants.items():
            title, flops = f"{name} at r{rung}", 1e12 * 8**rung * (costs or {}).get(name, 1)
            best = 0.01 if name == "base" else 0.02 / 2**rung
            noisy = enumerate(truth(rung) + 0.002 * random.normal(size=4))
            runs = [entry(title, seed, loss, flops, {LR: best}, best) for seed, loss in noisy]
            trials = [
                entry(title, 9, truth(rung) + np.log(lr / best) ** 2 / 9, flops, {LR: lr}, lr)
                for lr in (0.0025, 0.005, 0.01, 0.02, 0.04)
            ]
            entries.append(VariantEntries(title, runs, trials, rung=f"r{rung}"))
    folder.save(Index(entries, {}))


KINDS = {
    "base": law,
    "lasting": lambda rung: law(rung) - 0.1,
    "fading": lambda rung: law(rung) - 0.1 + 0.05 * rung,
    "same": law,
    "harmful": lambda rung: law(rung) + 0.1,
}


@pytest.fixture
def rows(command):
    def by_place(*flags):
        found = json.loads(command("compare", "s", "--format=json", *flags).out)
        return {(row["variant"], row["rung"]): row for row in found}

    return by_place


def test_each_rung_has_its_verdict_and_each_variant_its_trend(rows):
    record_ladder(KINDS, rungs=(2, 0, 1))
    found = rows()
    assert [rung for name, rung in found if name == "base"] == ["r0", "r1", "r2"]
    assert [found["fading", f"r{n}"]["verdict"] for n in range(3)] == ["better"] * 2 + ["unclear"]
    trends = [found[name, "r2"]["trend"] for name in KINDS]
    assert trends == ["baseline", "holds", "shrinks", "cannot be told", "no gain"]
    fading, lasting = found["fading", "r0"], found["lasting", "r0"]
    assert fading["gain_change_low"] < -0.1 < fading["gain_change_high"]
    assert lasting["extrapolated_flops"] == pytest.approx(512e12)
    for name, truth in (("mean", law(3) - 0.1), ("difference", -0.1)):
        assert lasting[f"extrapolated_{name}_low"] < truth < lasting[f"extrapolated_{name}_high"]
    assert lasting["extrapolated_mean"] == pytest.approx(law(3) - 0.1, abs=0.02)
    assert rows("--baseline=lasting")["base", "r0"]["trend"] == "no gain"


def test_nothing_is_extrapolated_past_a_failed_check_a_failed_run_or_too_far(command, rows):
    kinds = {"base": law, "stalled": lambda rung: law(min(rung, 1)), "risky": KINDS["lasting"]}
    record_ladder(kinds, costs={"stalled": 1.5}, failed=[("risky at r2", 3)])
    text = command("compare", "s").out
    assert "stalled: val/loss is not extrapolated, as its check failed" in text
    assert "stalled: unequal budget: 1.5 times the FLOPs of the baseline, at equal tokens" in text
    assert "risky: cannot be told: runs of risky at r2 failed." in text
    assert "base; stalled at r1; risky at r1: lr=0.01\n" in text
    assert "risky at r2: lr=0.005\n" in text
    found = rows("--flops=1e15")
    assert [found[name, "r2"]["extrapolated_mean"] is None for name in kinds] == [False, True, True]
    assert found["base", "r2"]["extrapolated_flops"] == 1e15
    assert "reach from above 6.40e+13 to 4.10e+15" in command("compare", "s", "--flops=1e20").out


def test_a_loss_is_called_one_and_no_section_is_there_to_say_none(command):
    record_ladder({"base": law, "harmful": KINDS["harmful"], "fading": KINDS["fading"]}, (0, 1))
    _, *lines = command("compare", "s").out.partition("\n\n")[2].splitlines()
    headings = [line for line in lines if not line.startswith(" ")]
    assert headings == ["As the size grows:", "Chosen by tuning:", "Notes:"] and len(lines) <= 9
    assert re.search(r"harmful: no gain: it loses 0\.\d+ at r0 and loses 0\.\d+ at r1", lines[1])
    assert re.search(r"gains 0\.\d+ at r1, a change of 0\.0\d+ ± \S+ for the worse", lines[2])
    assert lines[-1].startswith("  all variants: not extrapolated: that takes three rungs")


def test_an_extrapolation_says_what_it_assumes_and_when_the_text_would_run_out(command):
    record_ladder({"base": law, "other": KINDS["lasting"]})
    text = command("compare", "s").out
    assert "intervals that assume nothing stalls the loss above the ladder" in text
    assert text.count("r2 reads web 0.8 times, and the larger run would read it 2.3 times") == 1
    assert "would read" not in command("compare", "s", "--flops=9e13").out


def test_every_format_shows_a_ladder_and_keeps_names_as_text(command):
    name = "=$<b>|_$"
    record_ladder({"base": law, name: KINDS["lasting"]}, rungs=(0, 1))
    flags = ["--plot=ladder.svg", "--tuning_plot=rates.svg", "--report=r.html"]
    assert command("compare", "s", *flags).out.count("takes three rungs") == 1
    for file, words in (("ladder.svg", {name, "FLOPs"}), ("rates.svg", {name, "r1", LR, "0.005"})):
        assert words <= {text.strip() for text in ElementTree.parse(file).getroot().itertext()}
    page = Path("r.html").read_text()
    images = [base64.b64decode(image) for image in re.findall(r'base64,([^"]+)', page)]
    assert images[0] == Path("ladder.svg").read_bytes() and len(images) == 4
    assert "holds: it gains" in page and "<td>lr=0.0025</td>" in page and "<b>" not in page
    table = list(csv.DictReader(io.StringIO(command("compare", "s", "--format=csv").out)))
    assert [table[-1][key] for key in ("rung", "variant", "trend")] == ["r1", f"'{name}", "holds"]
    assert command("compare", "s", "--format=markdown").out.startswith("| rung | variant | seeds")


def test_a_gain_that_peaks_in_the_middle_does_not_hold():
    def gains(*means):
        return [
            {s: mean + 1e-3 * (s - 1) * (n + 1) for s in range(3)} for n, mean in enumerate(means)
        ]

    assert trend(gains(0.03, 0.04, 0.04), 1).verdict == "holds"
    assert trend(gains(0.03, 0.20, 0.04), 1).verdict == "cannot be told"


def test_a_trend_on_a_task_counts_the_error_of_its_questions():
    gains = [{s: mean + 1e-3 * s * n for s in range(3)} for n, mean in enumerate((0.1, 0.05))]
    assert trend(gains, 1, [[Error(0.001, 999)]] * 2).verdict == "shrinks"
    assert trend(gains, 1, [[Error(0.03, 999)]] * 2).verdict == "cannot be told"


@pytest.mark.slow
@pytest.mark.parametrize("noise", list(simulation.NOISES))
def test_a_constant_gain_is_seldom_called_shrinking_nor_a_halving_one_lasting(noise):
    constant, halving = (simulation.verdicts(left, noise, 3, 600) for left in (1, 0.5))
    assert constant["shrinks"] <= 0.05 < constant["holds"]
    assert halving["holds"] <= 0.05 < halving["shrinks"]


@pytest.mark.slow
@pytest.mark.parametrize("name", list(simulation.LAWS)[:4])
def test_the_next_rung_falls_in_its_interval(name):
    for rungs, widest in ((3, 0.25), (5, 0.1)):
        given, right, width = simulation.coverage(simulation.LAWS[name], rungs, 100)
        assert given > 0.8 and right >= 0.92 and width < widest
