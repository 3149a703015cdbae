"""A mixer in the user's own file, which only the working folder leads to."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lilm_lightning import LilmModule
from lilm_lightning.errors import UserError
from lilm_lightning.release import TrainedModel
from tests.processes import EXACT, QUICK, SMOKE, fit, fit_on
from tests.records import assert_agree, checkpoints, curve, info, only_run, runs

MINE = """
from __future__ import annotations

import torch
import yaml

import lilm_lightning.model.layers as layers
from lilm_lightning import LilmConfig
from lilm_lightning.model import sampling
from lilm_lightning.optim import Cosine
from tools import halved, sums
from tools.sums import SHAPES, shape

try:
    from tools.kernels import quick
except ImportError:
    quick = None

# A comment that is not for the export.
SHAPES["weight"] = 1.5
RATES = {}
RATES["first"] = torch.tensor(yaml.safe_load("0.5"))


@shape
def soft(x):
    return x.tanh()


class Decay(layers.Block):
    def __init__(self, config: LilmConfig, reach=2, floor=0.0, label=None):
        super().__init__(config)
        self.reach, self.floor = reach, floor
        self.out = layers.BranchOutput(config.n_embd, config.n_embd)
        torch.nn.init.eye_(self.out.weight)
        self.rate = torch.nn.Parameter(RATES["first"].repeat(config.n_embd))
        self.register_buffer("signs", torch.randn(config.n_embd).sign(), persistent=False)
        self.register_buffer("turn", torch.randn(1, dtype=torch.cfloat), persistent=False)

    def mix(self, x, rotation):
        mixed = halved((quick or sums.recent)(x, self.reach))
        mixed = SHAPES["soft"](mixed) * SHAPES["weight"] * (self.turn * self.turn).real
        return self.out(mixed * self.rate * self.signs + self.floor)


class Peek(Decay):
    def mix(self, x, rotation):
        return super().mix(x.flip(1), rotation)


class Mlp(layers.SwiGLU):
    def __init__(self, config, weight=0.01):
        super().__init__(config)
        self.weight, self.stack = weight, torch.nn.Parameter(torch.randn(3, 4, config.n_embd))

    def forward(self, x):
        size = torch.einsum("bti,eoi->bteo", x, self.stack).float().square().mean()
        return halved(super().forward(x)), {"size": self.weight * size}


class Rate(Cosine):
    pass
"""
SUMS = """
SHAPES = {}


def shape(function):
    return SHAPES.setdefault(function.__name__, function)


def recent(x, reach):
    import torch.nn.functional as F

    return sum(F.pad(x, (0, 0, by, 0))[:, : x.size(1)] for by in range(reach))


def halved(x):
    return x / 2
"""
RECEIVER = """
import sys, torch
from transformers import AutoModelForCausalLM
sys.modules["lilm_lightning"] = sys.modules["lightning"] = None
model = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
ids = torch.arange(12)[None]
torch.save(model(ids).logits.detach(), "logits.pt")
model.generate(ids, max_new_tokens=2)
model.save_pretrained("again")
"""
TYPES = "--model.config.layer_types"
NAMED = [f"{TYPES}=[mine.Decay, attention]", f"{TYPES}.reach=3", "--trainer.max_steps=2"]
NAMED += ["--model.config.feed_forward=mine.Mlp"]


def forget():
    for name in ("mine", "tools", "tools.sums"):
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def users_files(isolated, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    forget()
    Path("mine.py").write_text(MINE)
    Path("tools").mkdir()
    Path("tools/__init__.py").write_text("from .sums import halved\n")
    Path("tools/sums.py").write_text(SUMS)
    Path("tools/kernels.py").write_text("from a_library_for_gpus import quick")
    yield
    forget()


@pytest.fixture
def run(command):
    command("fit", *QUICK, *NAMED)
    forget()
    return only_run()


def test_the_users_own_run_needs_no_flag(command, run):
    for words in (
        ["generate", "--max_new_tokens=3"],
        ["validate", "--trainer.logger=false"],
        ["inspect", "--step=1"],
        ["fit", "--trainer.max_steps=3"],
    ):
        assert "edited" not in command(*words, f"--ckpt_path={run}").err
        forget()
    assert "mine.Decay" in command("plan", *QUICK, f"--model.init_from={run}").out
    assert TrainedModel.load(run).model.layers[0].reach == 3


def test_someone_elses_mixer_is_imported_only_when_it_is_named(command, run):
    shutil.copy(checkpoints(run)[-1], "theirs.ckpt")
    uses = [
        [*words, "--ckpt_path=theirs.ckpt"]
        for words in (
            ["generate", "--max_new_tokens=1"],
            ["validate"],
            ["fit", "--trainer.max_steps=3"],
        )
    ]
    uses += [["export", "--out=out", "--ckpt_path=theirs.ckpt"]]
    uses += [["plan", *QUICK, "--model.init_from=theirs.ckpt"]]
    for words in uses:
        assert "add --mixer mine.Decay --mixer mine.Mlp" in command(*words, code=1).err
    with pytest.raises(UserError, match="import its module first"):
        LilmModule.load_from_checkpoint("theirs.ckpt")
    assert "mine" not in sys.modules
    for words in (uses[0], uses[-1]):
        command(*words, "--mixer", "mine.Decay", "--mixer", "mine.Mlp")
        forget()
    command("plan", *QUICK, *NAMED, "--ckpt_path=theirs.ckpt")
    assert LilmModule.load_from_checkpoint("theirs.ckpt").model.layers[0].reach == 3


@pytest.mark.parametrize(
    "layer_types",
    [
        ["marker.Anything"],
        ["{class_path: marker.Anything}"],
        "[marker.Anything]",
        [{"class_path": "conv", "init_args": {"size": {"class_path": "marker.Anything"}}}],
        [{"class_path": "conv", "init_args": {"size": "{class_path: marker.Anything}"}}],
    ],
    ids=str,
)
def test_a_checkpoint_that_was_edited_in_the_users_run_imports_nothing(command, run, layer_types):
    Path("marker.py").touch()
    sys.path.append(str(Path.cwd()))
    content = torch.load(path := checkpoints(run)[-1])
    content["hyper_parameters"]["config"]["layer_types"] = layer_types
    torch.save(content, path)
    for words in (["generate"], ["validate"]):
        command(*words, f"--ckpt_path={run}", code=1)
    command("plan", *QUICK, f"--model.init_from={run}", code=1)
    assert "marker" not in sys.modules


def test_arguments_come_from_files_and_flags_with_their_types(command):
    Path("over.yaml").write_text(
        "model.config.layer_types: [{class_path: mine.Decay, init_args: {floor: 1e-3}}, attention]"
    )
    flags = [f"{TYPES}.init_args.reach=4", f"{TYPES}.label=[a, 2.0, true]", "--trainer.max_steps=1"]
    command("fit", *QUICK, "--config=over.yaml", *flags)
    arguments = TrainedModel.load("last").model.config.layer_arguments[0]
    assert json.dumps(arguments) == '{"floor": 0.001, "reach": 4, "label": ["a", 2.0, true]}'
    assert "no mixer of yours" in command("plan", *QUICK, f"{TYPES}.reach=4", code=1).err
    assert "'raech'" in command("plan", *QUICK, *NAMED, f"{TYPES}.raech=4", code=1).err


def test_other_arguments_or_edited_code_make_another_experiment(command, run):
    command("fit", *QUICK, *NAMED, f"{TYPES}.reach=4")
    Path("tools/sums.py").write_text(SUMS.replace("x / 2", "x / 4.0"))
    forget()
    command("fit", *QUICK, *NAMED)
    assert len({info(each)["tags"]["experiment.id"] for each in runs()}) == 3
    assert "edited since" in command("generate", f"--ckpt_path={run}", "--max_new_tokens=1").err


def test_a_mixer_that_peeks_leaves_no_run(command):
    assert "not causal" in command("fit", *QUICK, f"{TYPES}=[mine.Peek]", code=1).err
    assert not runs()


@pytest.mark.slow
def test_the_export_needs_neither_the_file_nor_this_package(command, run):
    said = command("export", f"--ckpt_path={run}", "--out=out", "--skip_check")
    expected = TrainedModel.load(run).model(torch.arange(12)[None])
    published = "".join(path.read_text() for path in Path("out").glob("*.py"))
    assert "not for the export" not in published
    assert all(name in said.out + said.err for name in ("mine.py", "sums.py"))
    assert Path("out/requirements.txt").read_text() == "PyYAML\n"
    Path("mine.py").unlink()
    shutil.rmtree("tools")
    subprocess.run([sys.executable, "-c", RECEIVER], check=True)
    torch.testing.assert_close(torch.load("logits.pt"), expected)


def test_an_import_that_an_export_cannot_follow_is_refused(command, run):
    Path("mine.py").write_text(MINE + "import tools.sums")
    refusal = command("export", f"--ckpt_path={run}", "--out=out", code=1).err
    assert "from tools.sums import" in refusal and not Path("out").exists()


@pytest.mark.slow
def test_mlflows_model_has_the_mixer_and_asks_for_its_libraries(command, store, run):
    import mlflow

    printed = command("export", f"--ckpt_path={run}", "--out=out", "--mlflow").out
    words = ["--prompt=def", "--max_new_tokens=4", "--temperature=0"]
    expected = command("generate", f"--ckpt_path={run}", *words).out
    Path("mine.py").unlink()
    forget()
    folder = mlflow.artifacts.download_artifacts(printed.split()[-1])
    assert "PyYAML" in Path(folder, "requirements.txt").read_text()
    settings = {"max_new_tokens": 4, "temperature": 0.0}
    assert mlflow.pyfunc.load_model(folder).predict(["def"], params=settings) == [expected]


def test_a_study_can_tune_an_argument(command):
    variants = f"{{plain: {{}}, tuned: {{tune: {{{TYPES[2:]}.raech: [2, 3]}}}}}}"
    settings = f"{{{TYPES[2:]}: [mine.Decay, attention]}}"
    study = f"base: {SMOKE[1]}\nseeds: [1, 2]\nsettings: {settings}\nvariants: {variants}"
    Path("study.yaml").write_text(study)
    assert "'raech'" in command("sweep", "--config=study.yaml", "--check", code=1).err
    Path("study.yaml").write_text(study.replace("raech", "reach"))
    assert "tuned" in command("sweep", "--config=study.yaml", "--check").out


@pytest.mark.slow
def test_it_trains_alike_on_packed_documents_under_fsdp():
    same = [*EXACT, *NAMED, "--data.isolate_documents=true", "--model.optimizer=Muon"]
    same += ["--model.config.activation_checkpointing=true"]
    fit(*same)
    fit_on("fsdp", 2, *same, "--name=sharded")
    assert curve(only_run(), "val/loss")
    sizes = [curve(run, "train/size") for run in (only_run("sharded"), only_run())]
    assert sizes[0] and sizes[0] == pytest.approx(sizes[1], rel=1e-4)
    assert_agree(only_run("sharded"), only_run(), 1e-4)


@pytest.mark.slow
def test_weights_that_a_batch_leaves_unused_train_alike_on_every_layout():
    same = [*EXACT, "--model.config.layer_types=[tests.mixers.Routed]", "--data.micro_batch_size=1"]
    fit(*same)
    for strategy in ("ddp", "fsdp"):
        fit_on(strategy, 2, *same, f"--name={strategy}", "--hang_timeout=60")
        assert_agree(only_run(strategy), only_run(), 1e-4)
