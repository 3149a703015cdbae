"""LilmModule and LilmDataModule under a plain Trainer, as in a notebook."""

import copy
import math
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.plugins import MixedPrecision

from lilm_lightning import LilmDataModule, LilmModel, LilmModule, hardware
from lilm_lightning.callbacks.step_counting import ValidateEvery
from lilm_lightning.errors import UserError
from lilm_lightning.optim import Cosine
from tests import golden
from tests.probes import NoteRows
from tests.texts import random_documents, write_documents

CONFIG = replace(golden.CONFIG, vocab_size=257, attn_dropout_p=0.0, resid_dropout_p=0.0)
TEXT = "Größe " + " ".join(str(number**2) for number in range(200)) + "\n"
VAL_TEXT = TEXT[:100] + "\n"  # 103 bytes


def data(**settings):
    Path("train.txt").write_text(TEXT, encoding="utf-8")
    Path("val.txt").write_text(VAL_TEXT, encoding="utf-8")
    usual = {"train": "train.txt", "val": "val.txt", "seq_len": 16, "batch_size": 5}
    return LilmDataModule(**usual | settings)


def trainer(**settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(accelerator="cpu", enable_model_summary=False, **quiet | settings)


def exact_nats(model, text):
    tokens = torch.tensor([256, *text.encode()])
    model = copy.deepcopy(model).double().eval()
    windows = zip(tokens[:-1].split(16), tokens[1:].split(16), strict=True)
    return sum(F.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in windows)


def test_uneven_accumulation_and_clipping_match_a_hand_written_loop():
    sgd = partial(torch.optim.SGD, lr=0.5)
    module, texts = LilmModule(CONFIG, sgd, Cosine(warmup_steps=2)), data(micro_batch_size=2)
    model = copy.deepcopy(module.model)
    fitted = trainer(max_steps=3, gradient_clip_val=0.3)
    fitted.fit(module, texts)
    for step, rate in enumerate([0.25, 0.5, 0.05]):
        batch = texts.train_batch(step)
        loss = F.cross_entropy(model(batch["inputs"]).mT, batch["targets"])
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        sgd(model.parameters(), lr=rate).step()
    torch.testing.assert_close(module.model.state_dict(), model.state_dict())
    logged = {key: value.item() for key, value in fitted.callback_metrics.items()}
    assert norm > 0.3
    assert logged["train/loss"] == pytest.approx(loss.item())
    assert logged["train/perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
    assert logged["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert logged["train/lr"] == pytest.approx(0.05)
    assert logged["train/tokens"] == 3 * 5 * 16
    assert logged["val/loss"] == pytest.approx(exact_nats(model, VAL_TEXT) / 103)
    assert logged["perf/tokens_per_second"] > 0 and "perf/mfu" not in logged


def test_mfu_counts_the_flops_once(monkeypatch):
    counts, count = [], LilmModel.flops_per_token

    def counting(model, seq_len):
        counts.append(count(model, seq_len))
        return counts[-1]

    monkeypatch.setattr(hardware, "peak_flops", lambda *_: 1e12)
    monkeypatch.setattr(LilmModel, "flops_per_token", counting)
    fitted = trainer(max_steps=3, log_every_n_steps=1)
    fitted.fit(LilmModule(CONFIG), data())
    (flops,), logged = counts, fitted.callback_metrics
    assert logged["perf/mfu"] == pytest.approx(logged["perf/tokens_per_second"] * flops / 1e12)


def test_scores_match_float64_for_each_source_and_together():
    Path("other.txt").write_text("短い\n", encoding="utf-8")
    module, texts = LilmModule(CONFIG), data(test=["val.txt", "other.txt"])
    (returned,) = trainer().test(module, texts, verbose=False)
    first, second = exact_nats(module.model, VAL_TEXT), exact_nats(module.model, "短い\n")
    expected = {}
    for key, nats, size in [("/val", first, 103), ("/other", second, 7), ("", first + second, 110)]:
        expected[f"test{key}/loss"] = nats / size
        expected[f"test{key}/perplexity"] = math.exp(nats / size)
        expected[f"test{key}/bits_per_byte"] = nats / size / math.log(2)
        expected[f"test{key}/tokens"] = size
    assert module.scores == pytest.approx(expected, rel=1e-6)
    assert returned == pytest.approx(expected, rel=1e-6)


def test_a_plain_trainer_resumes_exactly_and_loads_from_a_checkpoint():
    config = replace(CONFIG, resid_dropout_p=0.2)
    seed_everything(3)
    whole, first = (
        LilmModule(config, schedule=Cosine(0, 1)),
        LilmModule(config, schedule=Cosine(0, 1)),
    )
    trainer(max_steps=6).fit(whole, data(micro_batch_size=2))
    stopped = trainer(max_steps=3)
    stopped.fit(first, data(micro_batch_size=2))
    stopped.save_checkpoint("saved.ckpt")
    loaded = LilmModule.load_from_checkpoint("saved.ckpt")
    torch.testing.assert_close(loaded.state_dict(), first.state_dict(), rtol=0, atol=0)
    resumed = LilmModule(config, schedule=Cosine(0, 1))
    trainer(max_steps=6).fit(resumed, data(micro_batch_size=2), ckpt_path="saved.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_loading_from_a_checkpoint_imports_nothing_that_it_names(monkeypatch):
    fitted, module = trainer(max_steps=1), LilmModule(CONFIG)
    fitted.fit(module, data())
    fitted.save_checkpoint("saved.ckpt")
    Path("planted.py").write_text("open('imported', 'w').close()\nclass Planted: ...\n")
    monkeypatch.syspath_prepend(Path.cwd())
    content = torch.load("saved.ckpt")
    content["hyper_parameters"] |= {
        "_instantiator": "lightning.pytorch.cli.instantiate_module",
        "optimizer": {"class_path": "planted.Planted"},
        "init_from": "elsewhere",
    }
    torch.save(content, "saved.ckpt")
    loaded = LilmModule.load_from_checkpoint("saved.ckpt")
    assert not Path("imported").exists()
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_the_seed_decides_the_initial_weights():
    def head(seed):
        seed_everything(seed)
        return LilmModule(CONFIG).model.lm_head.weight

    assert torch.equal(head(1), head(1)) and not torch.equal(head(1), head(2))


def test_epochs_become_steps():
    texts, fitted = data(), trainer(max_epochs=2)
    fitted.fit(LilmModule(CONFIG), texts)
    assert fitted.global_step == math.ceil(2 * (len(TEXT.encode()) // 16) / 5)
    with pytest.raises(UserError, match="max_steps"):
        trainer(max_epochs=-1).fit(LilmModule(CONFIG), data())


def test_early_stopping_sees_the_validation_loss():
    callbacks = [ValidateEvery(2), EarlyStopping("val/loss", min_delta=100, patience=1)]
    fitted = trainer(max_steps=20, callbacks=callbacks)
    fitted.fit(LilmModule(CONFIG), data(micro_batch_size=2))
    assert fitted.global_step == 4


@pytest.mark.parametrize("kind", ["bf16-mixed", "bf16-true", "16-mixed"])
def test_low_precision_with_fused_adamw_and_clipping_tracks_float32(kind):
    def run(**settings):
        fitted = trainer(max_steps=4, gradient_clip_val=0.5, **settings)
        fitted.fit(LilmModule(CONFIG), data())
        return [fitted.callback_metrics[key].item() for key in ("val/loss", "train/grad_norm")]

    # As a plugin, since Lightning would swap float16 for bf16 on a CPU.
    low = {"plugins": MixedPrecision(kind, "cpu")} if kind == "16-mixed" else {"precision": kind}
    assert run(**low) == pytest.approx(run(), rel=0.02)


def test_flops_and_peaks():
    with torch.device("meta"):
        model = LilmModel(type(CONFIG)())
    assert model.flops_per_token(2048) == pytest.approx(1.422e9, rel=1e-3)
    assert hardware.peak_flops("NVIDIA H100 80GB HBM3", "bf16-mixed") == 989.4e12
    assert hardware.peak_flops("NVIDIA H100 PCIe", "bf16-mixed") == 756e12
    for name in ("NVIDIA L40", "NVIDIA RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"):
        assert hardware.peak_flops(name, "bf16-mixed") is None
    assert hardware.peak_flops("NVIDIA H100 80GB HBM3", "32-true") is None


def test_weights_keep_their_history_under_plain_trainers():
    def texts(**settings):
        path = write_documents("a.jsonl", random_documents(40))
        return LilmDataModule(path, seq_len=16, **{"val_fraction": 0.1} | settings)

    def fit(module, **settings):
        fitted = trainer(max_steps=3, callbacks=NoteRows())
        fitted.fit(module, texts(**settings))
        fitted.save_checkpoint("saved.ckpt")
        return module.scores["val/tokens"]

    module = LilmModule(CONFIG)
    held = fit(module)
    assert fit(module, val_fraction=0.5) == held
    assert fit(LilmModule.load_from_checkpoint("saved.ckpt"), val_fraction=0.5) == held
    assert fit(LilmModule(CONFIG, init_from="saved.ckpt"), batch_size=3) == held
    rows = Path("rows").read_text().split()
    assert len(set(rows)) == len(rows) == 3 * (8 + 8 + 8 + 3)
    (scores,) = trainer().validate(
        LilmModule(CONFIG, init_from="saved.ckpt"), texts(val_fraction=0.5)
    )
    assert scores["val/tokens"] == held


def test_lightnings_bar_and_interval_count_steps_through_a_resume():
    shown, validated = [], []

    class Bar(TQDMProgressBar):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            shown.append((self.train_progress_bar.n, self.train_progress_bar.total))

        def on_validation_end(self, fitting, module):
            validated.append(fitting.global_step)

    stopped = trainer(max_steps=2)
    stopped.fit(LilmModule(CONFIG), data(micro_batch_size=2))
    stopped.save_checkpoint("saved.ckpt")
    settings = {"enable_progress_bar": True, "val_check_interval": 3, "num_sanity_val_steps": 0}
    resumed = trainer(max_steps=7, callbacks=Bar(), **settings)
    resumed.fit(LilmModule(CONFIG), data(micro_batch_size=2), ckpt_path="saved.ckpt")
    assert shown == [(step, 7) for step in range(3, 8)] and validated == [3, 6, 7]


def test_model_checkpoint_saves_by_time():
    saver = ModelCheckpoint("saved", "{step}", train_time_interval=timedelta(0), save_top_k=-1)
    fitted = trainer(max_steps=3, callbacks=saver, enable_checkpointing=True)
    fitted.fit(LilmModule(CONFIG), data())
    assert sorted(path.stem for path in Path("saved").iterdir()) == ["step=1", "step=2", "step=3"]
