"""`size` and `tokens_per_parameter`."""

import json
from pathlib import Path

import pytest
import yaml

from lilm_lightning import LilmConfig
from lilm_lightning.config import sizing
from lilm_lightning.config.layers import merge
from lilm_lightning.errors import UserError
from lilm_lightning.runs.identity import differences
from lilm_lightning.training.build import (
    build_data,
    build_module,
    describe_experiment,
    read_request,
)
from tests.processes import EXPERIMENTS, QUICK
from tests.records import curve, info, only_run

DATA = {"data": {"train": "a.txt", "seq_len": 16, "batch_size": 4}}
QUIET = {"trainer": {"logger": False, "accelerator": "cpu", "precision": "32-true"}}
TINY = {"size": 1, "model.config.n_embd": 8, "tokens_per_parameter": 0.1, **DATA, **QUIET}
# Two tables, attention, a feed-forward network of 32 and three norms.
TINY_PARAMETERS = 2 * 257 * 8 + 4 * 8 * 8 + 3 * 8 * 32 + 3 * 8


@pytest.fixture(autouse=True)
def text(isolated):
    Path("a.txt").write_text("".join(f"{n * n} " for n in range(4000)))


def files(*layers):
    for number, layer in enumerate(layers):
        Path(f"f{number}.yaml").write_text(yaml.safe_dump(layer, sort_keys=False))
    return [f"--config=f{number}.yaml" for number in range(len(layers))]


def opened(arguments):
    request = read_request("fit", arguments)
    data = build_data(request)
    return request, data, build_module(request, data)


def built(*layers, flags=""):
    return opened([*files(*layers), *flags.split()])


def described(*layers, flags=""):
    request, data, module = built(*layers, flags=flags)
    data.prepare("fit")
    return describe_experiment(request, data, module)


def config(**keys):
    return {"model": {"config": keys}}


def test_size_16_is_the_reference_and_every_size_and_width_is_a_model():
    assert LilmConfig(**sizing.shape(16, {})) == LilmConfig()
    for size in range(1, 1025):
        found = LilmConfig(**sizing.shape(size, {}))
        assert found.n_attn_layers >= 1 and found.head_dim == 64
        assert LilmConfig(**sizing.shape(2, {"n_embd": 2 * size})).n_embd == 2 * size


SPELT = config(n_layer=3, n_conv_layers=3, n_embd=32, n_head=4, intermediate_size=48)


@pytest.mark.parametrize(
    ("layers", "flags", "expected"),
    [
        ([SPELT], "--size 2", (2, 128, 1, 2, 1, 352)),
        ([{"size": 2}], "--model.config.n_embd 512", (2, 512, 1, 8, 2, 1376)),
        ([SPELT], "--model.config.kv_heads 2 --size 2", (2, 128, 1, 2, 2, 352)),
        ([{"size": 8} | config(n_layer=2)], "--size 4", (2, 256, 1, 4, 1, 704)),
        ([{"size": 8}, SPELT], "", (3, 32, 3, 4, 1, 48)),
        ([{"size": 8}, SPELT, {"size": 1}], "", (1, 64, 0, 1, 1, 192)),
        ([{"size": 4} | config(layer_types=["conv"], head_width=32)], "", (4, 256, 4, 8, 2, 704)),
    ],
)
def test_what_comes_later_wins_and_the_rest_follows(layers, flags, expected):
    *_, module = built(*layers, flags=flags)
    assert tuple(getattr(module.config, key) for key in sizing.SHAPE) == expected
    if not flags:  # As a study hands its layers to a job.
        assert opened(merge(layers))[-1].config == module.config


@pytest.mark.parametrize(
    ("layer", "flags", "message"),
    [
        ({"size": 8} | SPELT, "", "nothing to decide"),
        ({}, "--size 8 --model.config.n_layer 2 --model.config.n_embd 64", "nothing to decide"),
        ({"tokens_per_parameter": 2, "trainer.max_steps": 5}, "", "both set the run's length"),
        ({}, "--trainer.max_epochs 1 --tokens_per_parameter 2", "both set the run's length"),
        ({"size": 0}, "", "size is 0"),
        ({"size": 10**9}, "", "from 1 to 1,024"),
        ({"size": "big"}, "", "size has a value that does not fit"),
        ({"size": 2} | config(n_head=0), "", "n_head is 0"),
        ({"size": 2} | config(n_embd=10**15), "", "n_embd is 1,000,000,000,000,000"),
        (TINY, "--tokens_per_parameter .nan", "above 0"),
        (TINY, "--tokens_per_parameter 1e-4", "too few for one step of 64"),
        (TINY, "--tokens_per_parameter 1e300", "from 1 to 1,000,000,000,000"),
    ],
)
def test_a_contradiction_or_an_impossible_value_is_refused(layer, flags, message):
    with pytest.raises(UserError, match=message):
        built(layer, flags=flags)


def test_the_later_length_wins_and_stages_keep_their_shares():
    def steps(*layers, flags=""):
        return described(*layers, flags=flags).settings["trainer"]["max_steps"]

    assert steps(TINY) == round(0.1 * TINY_PARAMETERS / 64) == 8
    assert steps(TINY, flags="--trainer.max_steps 5") == steps(TINY, {"trainer.max_steps": 5}) == 5
    assert steps(TINY, {"trainer.max_epochs": 1}, flags="--tokens_per_parameter 1") == 81
    stages = {"main": {"steps": 6}, "long": {"steps": 1, "data.seq_len": 32}}
    staged = described(TINY, {"stages": stages}, flags="--tokens_per_parameter 1")
    assert [stage["steps"] for stage in staged.settings["stages"].values()] == [60, 10]
    assert staged.training.timeline.ends == [60, 70] and staged.training.steps == 70


@pytest.mark.parametrize("more", [{}, {"stages": {"a": {"steps": 3}, "b": {"steps": 1}}}])
def test_printed_settings_and_the_record_give_the_same_experiment(capsys, more):
    sized = described(TINY | more)
    with pytest.raises(SystemExit):
        built(TINY | more, flags="--print_config")
    printed = yaml.safe_load(capsys.readouterr().out)
    for other in (described(printed), described(sized.settings)):
        assert not differences(sized, other)


def test_plan_shows_what_follows(command):
    flags = ["--config", EXPERIMENTS / "lilm1-200m.yaml", "--tokens_per_parameter=20", "--gpu=H100"]
    full = json.loads(command("plan", *flags, "--size=16", "--format=json").out)
    assert (full["parameters"]["total"], full["steps"]) == (262_228_992, 10_003)
    sheet = command("plan", *flags, "--size=8").out
    for text in ("Model of size 8", "8: 5 conv, 3 attention", "512, and 1,376", "or 20 per param"):
        assert text in sheet


def test_a_sized_run_resumes_goes_on_with_other_batches_and_gives_its_weights(command):
    arguments = files(TINY | {"checkpoint_every": 4})
    command("fit", *arguments)
    run = only_run("f0")
    assert max(curve(run, "train/tokens")) == 8
    assert [info(run)["tags"][key] for key in ("size", "tokens_per_parameter")] == ["1", "0.1"]
    assert "complete" in "".join(command("fit", *arguments, "--ckpt_path=last"))
    assert "Row 4" in command("inspect", *arguments, "--ckpt_path=f0", "--step=8").out
    command("validate", *arguments, "--ckpt_path=f0")

    longer = ["--tokens_per_parameter=0.2", "--data.batch_size=8", "--name=longer"]
    command("fit", "--ckpt_path=f0", *longer)
    assert max(curve(only_run("longer"), "train/tokens").items()) == (12, 1024)

    wrong = command("fit", *QUICK, "--model.init_from=f0", "--size=2", code=1).err
    assert "model.config.n_layer: 1 there, 2 here" in wrong
