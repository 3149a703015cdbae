"""A user's objective under a plain Trainer, against steps that are worked out by hand."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback

from lilm_lightning import LilmDataModule, LilmModule
from lilm_lightning.errors import UserError
from lilm_lightning.model.layers import SwiGLU
from lilm_lightning.objectives import NextToken, Objective, cross_entropy, token_log_probs
from lilm_lightning.optim import Cosine, Muon
from tests.dialogues import random_dialogues, write_dialogues
from tests.training.test_diagnostics import Curves, mixture
from tests.training.test_module import CONFIG, data, trainer

SGD = partial(torch.optim.SGD, lr=0.5)


class ChunkedZ(NextToken):
    def loss(self, model, batch):
        log_probs, log_sums = token_log_probs(model, batch)
        return {"loss": -log_probs.sum(), "z": 0.1 * log_sums.square().sum()}


class FullZ(NextToken):
    def loss(self, model, batch):
        return z_terms(model(batch["inputs"]).float(), batch["targets"])


def z_terms(logits, targets):
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return {"loss": loss, "z": 0.1 * logits.logsumexp(-1)[targets >= 0].square().sum()}


def conversations(**settings):
    path = write_dialogues("chats.jsonl", random_dialogues(30, 1, most_turns=1, most_words=2))
    return LilmDataModule(path, val_fraction=0, seq_len=200, batch_size=5, **settings)


@pytest.mark.parametrize("objective", [ChunkedZ, FullZ])
@pytest.mark.parametrize("source", [mixture, conversations])
def test_a_step_in_uneven_micro_batches_is_the_one_by_hand(objective, source):
    config, texts = replace(CONFIG, vocab_size=259, max_seq_len=200), source(micro_batch_size=2)
    module, logger = LilmModule(config, SGD, Cosine(0, 1), objective=objective()), Curves()
    model = copy.deepcopy(module.model)
    trainer(max_steps=1, logger=logger).fit(module, texts)
    batch = texts.train_batch(0)
    logits, targets = model(batch["inputs"], documents=batch.get("documents")), batch["targets"]
    means = {key: total / (targets >= 0).sum() for key, total in z_terms(logits, targets).items()}
    sum(means.values()).backward()
    SGD(model.parameters()).step()
    torch.testing.assert_close(module.model.state_dict(), model.state_dict())
    if source is mixture:
        means["max_logit"] = logits.max()
        losses = F.cross_entropy(logits.mT, targets, reduction="none")
        means["other/loss"] = losses[batch["sources"] == 1].mean()
    for name, mean in means.items():
        assert logger.by_key[f"train/{name}"][1] == pytest.approx(mean.item(), rel=1e-5)


def test_prepare_sees_the_whole_step_and_what_it_adds_is_split_with_the_rows():
    seen = []

    class ByRow(Objective):
        def prepare(self, model, batch):
            return batch | {"weights": torch.arange(5.0), "names": list("abcde"), "whole": "x"}

        def count(self, batch):
            return len(batch["inputs"])

        def loss(self, model, batch):
            seen.append(("".join(batch["names"]), batch["weights"].tolist(), batch["whole"]))
            return {"loss": cross_entropy(model, batch), "weight": batch["weights"].sum()}

    fitted = trainer(max_steps=1)
    fitted.fit(LilmModule(CONFIG, objective=ByRow()), data(micro_batch_size=2))
    assert seen == [("ab", [0, 1], "x"), ("cd", [2, 3], "x"), ("e", [4], "x")]
    assert fitted.callback_metrics["train/weight"] == 2
    assert fitted.callback_metrics["train/loss"] > 10 * fitted.callback_metrics["val/loss"]


@pytest.mark.parametrize(
    ("terms", "shown"),
    [
        (lambda loss: loss, "must return a dict"),
        (lambda loss: {"entropy": loss}, "must return a dict"),
        (lambda loss: {"loss": loss, "z": loss.repeat(2)}, "'z' of Faulty.loss is not"),
        (lambda loss: {"loss": loss, "lr": loss}, "'lr', which is taken"),
    ],
)
def test_terms_of_another_form_are_refused(terms, shown):
    class Faulty(Objective):
        def loss(self, model, batch):
            return terms(cross_entropy(model, batch))

    with pytest.raises(UserError, match=shown):
        trainer(max_steps=1).fit(LilmModule(CONFIG, objective=Faulty()), data())


def test_targets_that_prepare_scores_anew_are_scored_and_counted():
    class PromptsToo(NextToken):
        def prepare(self, model, batch):
            batch["targets"][:, :3] = batch["inputs"][:, 1:4]
            return batch

    texts, fitted = conversations(micro_batch_size=2), trainer(max_steps=1)
    module = LilmModule(replace(CONFIG, vocab_size=259, max_seq_len=200), objective=PromptsToo())
    model = copy.deepcopy(module.model)
    fitted.fit(module, texts)
    batch = PromptsToo().prepare(model, texts.train_batch(0))
    logits = model(batch["inputs"], documents=batch["documents"])
    expected = F.cross_entropy(logits.mT, batch["targets"]).item()
    assert fitted.callback_metrics["train/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_objective_may_hold_only_frozen_weights(is_frozen):
    class Scaled(NextToken):
        def __init__(self):
            self.scale = torch.nn.Linear(1, 1).requires_grad_(not is_frozen)

        def loss(self, model, batch):
            return {"loss": self.scale(cross_entropy(model, batch)[None])[0]}

    with nullcontext() if is_frozen else pytest.raises(UserError, match="weights of its own"):
        (fitted := trainer(max_steps=1)).fit(LilmModule(CONFIG, objective=Scaled()), data())
    assert fitted.global_step == is_frozen


class OneChannel(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.out = torch.nn.Linear(config.n_embd, 1)

    def forward(self, x):
        return self.out(x)


class SummedTerm(SwiGLU):
    def forward(self, x):
        return super().forward(x), {"size": x.square().sum()}


@pytest.mark.parametrize(
    ("name", "shown"), [("OneChannel", r"to \(2, 16, 1\)"), ("SummedTerm", "'size' as a sum")]
)
def test_a_feed_forward_network_that_would_train_wrongly_is_refused(name, shown):
    module = LilmModule(replace(CONFIG, feed_forward=f"{__name__}.{name}"))
    with pytest.raises(UserError, match=shown):
        trainer(max_steps=1).fit(module, data())


def test_only_the_loss_runs_under_autocast():
    seen = {}

    class Note(Callback):
        def on_after_backward(self, *_):
            seen["backward"] = torch.is_autocast_enabled("cpu")

        def on_before_optimizer_step(self, *_):
            seen["update"] = torch.is_autocast_enabled("cpu")

    class Noting(NextToken):
        def loss(self, model, batch):
            seen["loss"] = torch.is_autocast_enabled("cpu")
            return super().loss(model, batch)

    fitted = trainer(max_steps=1, precision="bf16-mixed", callbacks=Note(), limit_val_batches=0)
    fitted.fit(LilmModule(CONFIG, objective=Noting()), data(batch_size=1))
    assert seen == {"loss": True, "backward": False, "update": False}


def test_muon_updates_stacked_experts_as_it_would_each_alone():
    torch.manual_seed(0)
    stacked = torch.nn.Parameter(torch.randn(3, 8, 4))
    apart = [torch.nn.Parameter(matrix.clone()) for matrix in stacked.detach()]
    stacked.grad = torch.randn_like(stacked)
    for matrix, grad in zip(apart, stacked.grad, strict=True):
        matrix.grad = grad.clone()
    for params in ([stacked], apart):
        Muon([{"name": "hidden", "params": params}]).step()
    torch.testing.assert_close(stacked.detach(), torch.stack(apart).detach())
