"""Each optimizer works, resumes exactly and shards, or is refused before the first step."""

import json
from functools import partial
from pathlib import Path
from pydoc import locate

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lilm_lightning import LilmModule
from lilm_lightning.callbacks.step_counting import ValidateEvery
from lilm_lightning.errors import UserError
from lilm_lightning.optim import Cosine
from tests.processes import EXACT, callback, fit, fit_on
from tests.records import assert_agree, assert_identical, only_run
from tests.training.test_module import CONFIG, VAL_TEXT, data, exact_nats, trainer

WORKING = {
    "torch.optim.Adafactor": {},
    "torch.optim.Adagrad": {},
    "torch.optim.AdamW": {"fused": True},
    "torch.optim.NAdam": {},
    "torch.optim.RMSprop": {"lr": 0.001},
    "torch.optim.SGD": {"lr": 0.1, "momentum": 0.9},
    "transformers.optimization.Adafactor": {"lr": None},
    "schedulefree.AdamWScheduleFree": {},
    "schedulefree.SGDScheduleFree": {"lr": 0.1},
    "prodigyopt.Prodigy": {"d0": 1e-4},
    "lion_pytorch.Lion": {"lr": 0.001},
}


def module(path, **settings):
    return LilmModule(CONFIG, partial(locate(path), **WORKING.get(path, {}) | settings))


@pytest.mark.parametrize("path", WORKING)
def test_it_learns_and_resumes_exactly_whenever_it_validated_and_saved(path):
    whole, stopped, resumed = module(path), module(path), module(path)
    start = exact_nats(whole.model, VAL_TEXT) / 103
    trainer(max_steps=6, num_sanity_val_steps=0).fit(whole, data())
    assert whole.scores["val/loss"] < start
    saving = [ValidateEvery(1), ModelCheckpoint(".", "{step}", save_top_k=-1)]
    trainer(max_steps=6, callbacks=saving, enable_checkpointing=True).fit(stopped, data())
    trainer(max_steps=6).fit(resumed, data(), ckpt_path="step=3.ckpt")
    for other in (stopped, resumed):
        torch.testing.assert_close(other.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_schedule_free_validates_and_saves_its_average():
    path = "schedulefree.AdamWScheduleFree"
    ours, theirs, texts = module(path), module(path).model, data()
    ours.schedule = Cosine(0, 1)
    saving = ModelCheckpoint(".", "saved", every_n_train_steps=4)
    trainer(max_steps=4, callbacks=[saving], enable_checkpointing=True).fit(ours, texts)
    optimizer = locate(path)(theirs.parameters())
    optimizer.train()
    for batch in map(texts.train_batch, range(4)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(theirs(batch["inputs"]).mT, batch["targets"]).backward()
        optimizer.step()
    trained = exact_nats(theirs, VAL_TEXT) / 103
    optimizer.eval()
    averaged = pytest.approx(exact_nats(theirs, VAL_TEXT) / 103, abs=1e-4)
    assert trained != averaged and ours.scores["val/loss"] == averaged
    for kept in (ours, LilmModule.load_from_checkpoint("saved.ckpt")):
        assert exact_nats(kept.model, VAL_TEXT) / 103 == averaged


class Forgetful(torch.optim.SGD):
    count = 0

    def step(self, closure=None):
        self.count += 1
        for group in self.param_groups:
            group["lr"] = 0.1 / self.count
        return super().step(closure)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (torch.optim.LBFGS, "per-parameter options"),
        (lambda groups: torch.optim.LBFGS([p for g in groups for p in g["params"]]), "closure"),
        (locate("schedulefree.AdamWScheduleFreeClosure"), "closure"),
        (torch.optim.SparseAdam, "dense gradients"),
        (torch.optim.Muon, "2D parameters"),
        (Forgetful, "cannot resume"),
    ],
)
def test_it_is_refused_with_the_reason(kind, reason):
    fitted = trainer(max_steps=2)
    with pytest.raises(UserError, match=reason):
        fitted.fit(LilmModule(CONFIG, kind), data())
    assert fitted.global_step == 0


def test_a_schedule_is_refused_where_there_is_no_rate_to_scale():
    adafactor = locate("transformers.optimization.Adafactor")
    with pytest.raises(UserError, match="sets its own rate"):
        trainer(max_steps=2).fit(LilmModule(CONFIG, adafactor, Cosine(1)), data())


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [p for p in WORKING if "torch.optim" not in p or "Adaf" in p or "AdamW" in p]
)
def test_under_fsdp(path):
    spec = json.dumps({"class_path": path, "init_args": WORKING[path]})
    same = [*EXACT, "--trainer.max_steps=6", "--validate_every=2", f"--model.optimizer={spec}"]
    if path.endswith(("Adafactor", "Prodigy")):
        first, _ = fit_on("fsdp", 2, *same, code=1)
        assert "cannot run under FSDP" in first.stderr and "Traceback" not in first.stderr
        assert not list(Path().glob("runs/*/*/run.json"))
        return
    fit(*same, "--name=alone")
    fit_on("fsdp", 2, *same, "--name=whole")
    fit_on("fsdp", 2, *same, callback("Signal", step=3), code=143)
    fit_on("fsdp", 2, *same, "--ckpt_path=last")
    assert_identical(only_run(), only_run("whole"))
    assert_agree(only_run(), only_run("alone"), 2e-3)
