"""What would stall a GPU shows on the CPU too: graph breaks, recompiles and scalar reads."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from lilm_lightning import LilmModule
from lilm_lightning.callbacks.step_counting import ValidateEvery
from lilm_lightning.objectives import chunked_loss as loss
from lilm_lightning.optim import AdamW, Muon
from tests.training.test_module import CONFIG, data, trainer


class CountGraphs(Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_start(self, trainer, *_):
        self.by_step[trainer.global_step] = counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_one_graph_for_each_kind_of_layer_and_no_recompiles(monkeypatch, dropout):
    # The same tracing, without the minute that generating C++ takes.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(
        loss, "_compiled_loss_and_gradient", loss._compiled_loss_and_gradient.__wrapped__
    )
    torch.compiler.reset()
    counters.clear()
    config = replace(CONFIG, attn_dropout_p=dropout, resid_dropout_p=dropout)
    graphs = CountGraphs()
    module = LilmModule(config, compile=True)
    fitted = trainer(max_steps=6, num_sanity_val_steps=0, callbacks=[ValidateEvery(2), graphs])
    fitted.fit(module, data(batch_size=4, micro_batch_size=2))
    assert not counters["graph_break"]
    # Two kinds of layer, the final norm and the loss; then all but the loss, for validation.
    assert graphs.by_step == {0: 0, 1: 4, 2: 7, 3: 7, 4: 7, 5: 7}
    assert not any("_orig_mod" in key for key in module.state_dict())


def test_many_stages_each_compile_once_and_none_falls_back_to_eager(monkeypatch):
    compiled, ran = Counter(), Counter()
    fitted = trainer(num_sanity_val_steps=0, limit_val_batches=0, max_steps=20)

    def counting(graph, _):
        compiled[fitted.global_step] += 1
        return lambda *inputs: ran.update([fitted.global_step]) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    monkeypatch.setattr(loss, "_compiled_loss_and_gradient", lambda: loss._loss_and_gradient)
    torch.compiler.reset()
    texts = data()
    (plain,) = texts.timeline.stages
    stages = [
        replace(plain, name=f"s{n}", start=2 * n, end=2 * n + 2, model={"resid_dropout_p": n / 20})
        for n in range(10)
    ]
    texts.use_stages(stages)
    module = LilmModule(replace(CONFIG, n_layer=1, n_conv_layers=1), compile=True)
    with torch._dynamo.config.patch(recompile_limit=8, optimize_ddp=True):
        fitted.fit(module, texts)
        assert not torch._dynamo.config.optimize_ddp
    # The final norm has no dropout, so its first graph serves every stage.
    assert compiled == dict.fromkeys(range(0, 20, 2), 1) | {0: 2}
    assert ran == dict.fromkeys(range(20), 2)


class ScalarReads(TorchDispatchMode):
    def __init__(self, trainer):
        super().__init__()
        self.trainer, self.steps = trainer, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            self.steps.add(self.trainer.global_step)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer", [AdamW, Muon])
def test_the_host_reads_no_scalar_between_logging_steps(optimizer):
    fitted = trainer(max_steps=9, log_every_n_steps=4, gradient_clip_val=1, num_sanity_val_steps=0)
    module, texts = LilmModule(CONFIG, optimizer), data(micro_batch_size=2)
    with ScalarReads(fitted) as reads:
        fitted.fit(module, texts)
    # The steps that log read whole lists, which only test_meta_device.py can see.
    assert reads.steps - {0} == {9}
