"""Loss scaling, on the CPU. As a plugin, since Lightning would swap float16 for bf16 there."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision

from lilm_lightning import LilmModule
from lilm_lightning.errors import Diverged
from lilm_lightning.optim import AdamW, Cosine, Muon
from tests.probes import Poison
from tests.training.test_fast_path import ScalarReads
from tests.training.test_module import CONFIG, data, trainer


def scaled(steps, scale, **settings):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=4)
    usual = {"gradient_clip_val": 1, "limit_val_batches": 0, "log_every_n_steps": 1}
    return trainer(
        max_steps=steps, plugins=MixedPrecision("16-mixed", "cpu", scaler), **usual | settings
    )


def fit(fitted, optimizer=AdamW, **how):
    module = LilmModule(CONFIG, optimizer, Cosine(0, 1))
    fitted.fit(module, data(batch_size=2, micro_batch_size=1, seq_len=8), **how)
    return module


class Moves(Callback):
    def __init__(self):
        self.moved = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.before = module.model.head.weight.clone()

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step > len(self.moved):
            self.moved.append(not torch.equal(self.before, module.model.head.weight))


@pytest.mark.parametrize("optimizer", [AdamW, Muon, torch.optim.AdamW])
def test_overflows_are_skipped_are_no_divergence_and_resume_exactly(optimizer):
    moves = Moves()
    whole = scaled(24, 2.0**30, callbacks=[moves])
    trained = fit(whole, optimizer)
    skipped = whole.callback_metrics["train/skipped_steps"]
    assert 12 < skipped == moves.moved.count(False) < 22 and not any(moves.moved[:11])

    stopped = scaled(19, 2.0**30)
    fit(stopped, optimizer)
    stopped.save_checkpoint("saved.ckpt")
    resumed = scaled(24, 2.0**30)
    weights = fit(resumed, optimizer, ckpt_path="saved.ckpt").state_dict()
    torch.testing.assert_close(weights, trained.state_dict(), rtol=0, atol=0)
    assert resumed.precision_plugin.state_dict() == whole.precision_plugin.state_dict()
    assert resumed.callback_metrics["train/skipped_steps"] == skipped


@pytest.mark.parametrize(("loss", "count"), [(True, 10), (False, 40)])
def test_what_no_scale_can_mend_is_divergence(loss, count):
    with pytest.raises(Diverged, match=f"{count} of the last {count} steps"):
        fit(scaled(50, 8.0, callbacks=[Poison(list(range(51)), loss=loss)]))


def test_the_scaler_does_not_make_the_host_wait():
    fitted = scaled(6, 8.0, log_every_n_steps=4)
    with ScalarReads(fitted) as reads:
        fit(fitted)
    assert reads.steps - {0} <= {1, 4, 6}
