"""Steps on the meta device, which like a GPU is not the host, and unlike one cannot be read."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lilm_lightning import LilmModule
from lilm_lightning.callbacks.step_counting import ValidateEvery
from lilm_lightning.objectives import NextToken, token_log_probs
from lilm_lightning.optim import AdamW, Muon
from tests import mixers  # noqa: F401 - registers their kinds
from tests.training.test_module import CONFIG, TEXT, data

READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"}


class MetaAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class Boundary(TorchFunctionMode, Callback):
    """Notes the steps that read the device, and the calls that mix its tensors with the host's."""

    def __init__(self):
        super().__init__()
        self.step, self.reads, self.mixed = 0, set(), set()

    def on_train_batch_start(self, trainer, *_):
        self.step = trainer.global_step + 1

    def on_train_end(self, *_):
        self.step = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        fetches = name == "to" and str(args[1] if args[1:] else kwargs.get("device")) == "cpu"
        if (name in READS or fetches) and args[0].is_meta:
            self.reads.add(self.step)
            return function(torch.ones_like(args[0], device="cpu"), *args[1:], **kwargs)
        sends = name in ("tensor", "as_tensor") and str(kwargs.get("device")) == "meta"
        mixes = any(x.is_meta for x in tensors) and any(x.is_cpu and x.ndim for x in tensors)
        if self.step and (sends or mixes):
            self.mixed.add(name)
        return function(*args, **kwargs)


def fit(optimizer, *callbacks, objective=None):
    Path("other.txt").write_text(TEXT.upper()[::-1], encoding="utf-8")
    config = replace(CONFIG, n_layer=3, layer_types=["conv", "attention", "decayed"])
    boundary = Boundary()
    fitted = Trainer(
        strategy=SingleDeviceStrategy("meta", accelerator=MetaAccelerator()),
        max_steps=5,
        log_every_n_steps=3,
        limit_val_batches=0,
        gradient_clip_val=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[boundary, ValidateEvery(), *callbacks],
    )
    fitted.strategy.teardown = lambda: None  # It would move the weights to the host.
    module = LilmModule(replace(config, resid_dropout_p=0.1), optimizer, objective=objective)
    texts = data(train=["train.txt", "other.txt"], batch_size=2, micro_batch_size=1)
    with pytest.MonkeyPatch.context() as patch, boundary:
        patch.setattr("lilm_lightning.training.optimizer.StepGuard.check", lambda *_: None)
        fitted.fit(module, texts)
    assert module.model.head.weight.is_meta
    return boundary


@pytest.mark.parametrize("optimizer", [AdamW, Muon])
def test_nothing_is_made_on_the_host_or_read_between_logging_steps(optimizer):
    boundary = fit(optimizer)
    assert boundary.reads - {0} == {1, 3, 5}
    assert not boundary.mixed


class Weighted(NextToken):
    def __init__(self):
        self.weights = torch.ones(257)

    def prepare(self, model, batch):
        return batch | {"weights": self.weights[batch["targets"]]}

    def loss(self, model, batch):
        log_probs, log_sums = token_log_probs(model, batch)
        return {"loss": -(batch["weights"] * log_probs).sum(), "z": log_sums.square().sum()}


def test_nor_by_an_objective_that_prepares_and_holds_a_tensor():
    boundary = fit(AdamW, objective=Weighted())
    assert boundary.reads - {0} == {1, 3, 5}
    assert not boundary.mixed


class Careless(Callback):
    def on_after_backward(self, trainer, module):
        (module.totals.terms["loss"] + torch.tensor(1.0, device=module.device)).item()


def test_the_check_notices_both_faults():
    boundary = fit(AdamW, Careless())
    assert boundary.reads >= {2, 4} and boundary.mixed == {"tensor"}
