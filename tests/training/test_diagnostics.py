"""What is logged of each source and layer, and what a user's callback reads."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from lilm_lightning import LilmModule
from lilm_lightning.callbacks.step_counting import ValidateEvery
from lilm_lightning.data import Source
from lilm_lightning.optim import AdamW, Cosine, Muon
from tests.processes import EXACT, callback, fit, fit_on
from tests.records import assert_agree, assert_identical, curve, only_run
from tests.training.test_module import CONFIG, TEXT, data, trainer


class Curves(CSVLogger):
    def __init__(self):
        super().__init__(".")
        self.by_key = {}

    def log_metrics(self, metrics, step=None):
        for key, value in metrics.items():
            assert step not in self.by_key.setdefault(key, {})
            self.by_key[key][step] = value


def mixture(weight=1, **settings):
    Path("other.txt").write_text(TEXT.upper()[::-1].replace(" ", "_"), encoding="utf-8")
    return data(
        train=[Source("train.txt", weight=weight), Source("other.txt", weight=1)], **settings
    )


def norm(tensors):
    return torch.cat([tensor.double().flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize("optimizer", [AdamW, Muon, torch.optim.AdamW])
def test_every_figure_matches_one_worked_out_by_hand(optimizer):
    module, texts, logger = LilmModule(CONFIG, optimizer), mixture(micro_batch_size=2), Curves()
    before = copy.deepcopy(module.model)
    trainer(max_steps=1, gradient_clip_val=0.1, logger=logger).fit(module, texts)
    batch = texts.train_batch(0)
    logits = before(batch["inputs"])
    losses = F.cross_entropy(logits.mT, batch["targets"], reduction="none")
    losses.mean().backward()
    expected = {"train/max_logit": logits.max().item()}
    for number, name in enumerate(["train", "other"]):
        expected[f"train/{name}/loss"] = losses[batch["sources"] == number].mean().item()
    paths = {"embedding": "embed_tokens", "final_norm": "final_norm", "head": "lm_head"}
    for name, path in (
        paths | {f"layer_{i}": f"layers.{i}" for i in range(CONFIG.n_layer)}
    ).items():
        old, new = (list(m.get_submodule(path).parameters()) for m in (before, module.model))
        expected[f"grad_norm/{name}"] = norm(weight.grad for weight in old)
        expected[f"weight_norm/{name}"] = norm(new)
        expected[f"update_norm/{name}"] = norm(map(torch.sub, new, old))
    assert {key: logger.by_key[key][1] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("optimizer", [AdamW, Muon])
def test_logging_changes_no_result_and_a_rare_source_is_not_missed(optimizer):
    def run(every):
        module, logger = LilmModule(CONFIG, optimizer), Curves()
        fitted = trainer(max_steps=12, log_every_n_steps=every, logger=logger, gradient_clip_val=1)
        fitted.fit(module, mixture(weight=7, batch_size=2))
        return module.state_dict(), logger.by_key["train/other/loss"]

    (always, every_loss), (seldom, some_losses) = run(1), run(4)
    torch.testing.assert_close(seldom, always, rtol=0, atol=0)
    assert len(every_loss) == 3 and not any(step % 4 == 0 for step in every_loss)
    assert some_losses == every_loss


class Reader(Callback):
    def __init__(self):
        self.read = {}

    def note(self, key, step, value):
        self.read.setdefault(key, {})[step] = float(value)

    def on_train_batch_start(self, trainer, *_):
        self.note(
            "lr at start", trainer.global_step + 1, trainer.optimizers[0].param_groups[0]["lr"]
        )

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.note("lr before step", trainer.global_step + 1, optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert batch_idx + 1 == trainer.global_step
        self.note("outputs", trainer.global_step, outputs["loss"])
        for key, value in trainer.callback_metrics.items():
            self.note(key, trainer.global_step, value)

    def on_validation_epoch_end(self, trainer, module):
        self.note("validated", trainer.global_step, trainer.callback_metrics["val/loss"])


def test_a_callback_reads_the_true_values_of_its_own_step():
    def run(every, *callbacks):
        module, logger = LilmModule(CONFIG, partial(AdamW, lr=0.01), Cosine(2)), Curves()
        settings = {"log_every_n_steps": every, "logger": logger, "num_sanity_val_steps": 0}
        fitted = trainer(max_steps=6, callbacks=[*callbacks, ValidateEvery(3)], **settings)
        fitted.fit(module, data(micro_batch_size=2))
        return logger.by_key

    reader = Reader()
    true, _ = run(1), run(50, reader)
    read = reader.read
    assert read["lr at start"] == read["lr before step"] == true["train/lr"]
    assert read["outputs"] == true["train/loss"] and read["validated"] == true["val/loss"]
    for key in ("loss", "lr", "grad_norm", "tokens", "flops", "skipped_steps"):
        assert read[f"train/{key}"] == true[f"train/{key}"], key
    assert read["grad_norm/head"] == {step: true["grad_norm/head"][step] for step in (1, 3, 6)}


def test_every_layout_logs_the_same_and_a_users_mixer_starts_and_resumes_alike():
    mixture()
    same = [*EXACT, "--trainer.max_steps=4", "--validate_every=2", "--data.micro_batch_size=3"]
    same += ["--data.train=[train.txt, other.txt]", "--data.val=val.txt", "--data.seq_len=16"]
    same += ["--model.config.layer_types=[decayed, attention]"]
    same += ["--trainer.callbacks+=tests.mixers.Imported"]
    fit(*same, "--name=alone")
    fit_on("ddp", 2, *same, "--name=ddp")
    fit_on("fsdp", 2, *same, "--name=fsdp")
    keys = ["train/max_logit", "train/other/loss", "train/grad_norm"]
    for kind in ("grad", "weight", "update"):
        keys += [f"{kind}_norm/{part}" for part in ("embedding", "layer_0", "final_norm")]
    for name in ("ddp", "fsdp"):
        assert_agree(only_run(name), only_run("alone"), 1e-4)
        for key in keys:
            expected = curve(only_run("alone"), key)
            assert len(expected) == 4
            assert curve(only_run(name), key) == pytest.approx(expected, rel=1e-3), key
    fit_on("fsdp", 2, *same, callback("Signal", step=3), code=143)
    fit_on("fsdp", 2, *same, "--ckpt_path=last")
    assert_identical(only_run(), only_run("fsdp"))


def test_bf16_under_fsdp_computes_what_ddp_does():
    same = [*EXACT, "--trainer.max_steps=4", "--validate_every=2", "--data.micro_batch_size=1"]
    same += ["--trainer.precision=bf16-mixed", "--data.batch_size=4", "--data.val_max_bytes=300"]
    # Tied, even the head's gradient is rounded alike.
    same += ["--model.config.tie_embeddings=true"]
    for strategy in ("ddp", "fsdp"):
        fit_on(strategy, 2, *same, f"--name={strategy}")
    # A norm, a filter or RoPE in bf16 would show at once. Later, any rounding grows.
    for key in ("train/loss", "grad_norm/embedding", "grad_norm/layer_0", "grad_norm/final_norm"):
        first = [curve(only_run(name), key)[1] for name in ("ddp", "fsdp")]
        assert first[0] == pytest.approx(first[1], rel=2e-6), key
    assert_agree(only_run("fsdp"), only_run("ddp"), 1e-3)
