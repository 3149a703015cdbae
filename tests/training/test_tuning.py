"""model.train_only and model.lora in one process, and what they are taken to cost."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lilm_lightning import LilmModel, LilmModule
from lilm_lightning.errors import UserError
from lilm_lightning.model.layers import Block
from lilm_lightning.objectives import cross_entropy, token_log_probs
from lilm_lightning.optim import AdamW, Cosine, Muon, ScaledMuon
from tests.records import load
from tests.training import test_collectives
from tests.training.test_collectives import third_step  # noqa: F401 - a fixture
from tests.training.test_module import CONFIG, VAL_TEXT, data, exact_nats, trainer

SMALL = replace(CONFIG, n_layer=3, n_conv_layers=1)
LORA = {"rank": 2, "alpha": 6}
IDS = torch.arange(24).view(2, 12)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
IN_PLACE = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}


def trained_names(module):
    return {name for name, weight in module.model.named_parameters() if weight.requires_grad}


def fit_and_save(module, steps, callbacks=(), **options):
    saving = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=2)
    fitted = trainer(max_steps=steps, callbacks=[*callbacks, saving], enable_checkpointing=True)
    fitted.fit(module, data(), **options)


def test_adapters_train_and_merge_as_those_of_peft():
    import peft

    sgd, texts = partial(torch.optim.SGD, lr=0.5), data(micro_batch_size=2)
    targets = ["q_proj", "conv_proj", "w_down"]
    ours = LilmModule(SMALL, sgd, Cosine(0, 1), lora=LORA | {"targets": targets})
    first, plain = copy.deepcopy(ours.model.state_dict()), LilmModule(SMALL).model
    assert_equal(ours.model.merged(first), plain.state_dict())
    plain.config.get = {}.get  # peft reads a config that is not transformers' as a dict.
    theirs = peft.get_peft_model(plain, peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets))
    for name, weight in plain.named_parameters():
        if name.endswith(".lora_A.default.weight"):
            assert weight.abs().max() <= weight.size(1) ** -0.5
            weight.data.copy_(first[name.replace("lora_A.default.weight", "lora_a")])
    trainer(max_steps=4).fit(ours, texts)
    optimizer = sgd(theirs.parameters())
    for batch in map(texts.train_batch, range(4)):
        optimizer.zero_grad()
        F.cross_entropy(theirs(batch["inputs"]).mT, batch["targets"]).backward()
        optimizer.step()
    with torch.autocast("cpu"):  # As in a step, where it must not round the weights.
        merged = ours.model.merged(ours.model.state_dict())
    torch.testing.assert_close(merged, theirs.merge_and_unload().state_dict(), rtol=0, atol=1e-6)
    moved = {name for name in merged if (merged[name] - first[name]).abs().max() > 1e-4}
    assert moved == {name for name in merged if name.split(".")[-2] in targets}


@pytest.mark.parametrize(
    "optimizer", [AdamW, Muon, partial(ScaledMuon, lr=1e-3), torch.optim.Adagrad, AdamWScheduleFree]
)
@pytest.mark.parametrize("tuning", [{"lora": LORA}, {"train_only": "final_norm,layers.1.norm*"}])
def test_it_resumes_exactly_and_frozen_weights_have_no_state(optimizer, tuning):
    whole, resumed = (LilmModule(SMALL, optimizer, **tuning) for _ in range(2))
    first = copy.deepcopy(whole.model.state_dict())
    fit_and_save(whole, 4)
    trainer(max_steps=4).fit(resumed, data(), ckpt_path="step=2.ckpt")
    assert_equal(resumed.state_dict(), whole.state_dict())
    moved = {k for k, weight in whole.model.state_dict().items() if not weight.equal(first[k])}
    assert moved == trained_names(whole) == set(load("step=4.ckpt")["optimizer_states"][0]["state"])
    plain = LilmModule.load_from_checkpoint("step=4.ckpt").model
    assert plain.state_dict().keys() == LilmModel(SMALL).state_dict().keys()
    assert exact_nats(plain, VAL_TEXT) / 103 == pytest.approx(whole.scores["val/loss"])


def test_lightnings_weight_averaging_resumes_exactly():
    whole, resumed = (LilmModule(SMALL, lora=LORA) for _ in range(2))
    fit_and_save(whole, 4, [WeightAveraging()])
    fitted = trainer(max_steps=4, callbacks=[WeightAveraging()])
    fitted.fit(resumed, data(), ckpt_path="step=2.ckpt")
    assert_equal(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    "later", [{}, {"lora": {"rank": 2}}, {"lora": {"rank": 3}}, {"train_only": "mlp"}]
)
def test_other_settings_go_on_from_the_merged_model(later):
    fit_and_save(LilmModule(SMALL, partial(AdamW, lr=0.05), lora=LORA), 2)
    branch = LilmModule(SMALL, partial(AdamW, lr=0), **later)
    with pytest.warns(UserWarning, match="optimizer starts anew"):
        fit_and_save(branch, 4, ckpt_path="step=2.ckpt")
    before, after = load("step=2.ckpt"), load("step=4.ckpt")
    assert_equal(after["state_dict"], before["state_dict"])
    assert {int(state["step"]) for state in after["optimizer_states"][0]["state"].values()} == {2}


def test_patterns_match_whole_parts_and_a_trained_matrix_needs_no_adapter():
    config = replace(SMALL, n_layer=12)
    with torch.device("meta"):
        names = trained_names(LilmModule(config, train_only=["layers.1"]))
        both = LilmModule(
            config, train_only="layers.1?.attn", lora={"rank": 1, "targets": "v_proj"}
        )
    assert {name.split(".")[1] for name in names} == {"1"}
    assert {name for name in trained_names(both) if "v_proj" in name} == {
        *(f"layers.{index}.attn.v_proj.lora_{half}" for index in range(1, 10) for half in "ab"),
        *(f"layers.{index}.attn.v_proj.weight" for index in (10, 11)),
    }


@pytest.mark.parametrize(
    ("tuning", "reason"),
    [
        ({"train_only": ["mlp", "norm"]}, r"'norm', which matches nothing(.|\n)*layers.2.norm1"),
        ({"lora": {"rank": 2, "targets": "lm_head"}}, r"matches nothing(.|\n)*attn.q_proj"),
        ({"lora": {"rank": 2}, "train_only": "layers"}, "every matrix that lora would adapt"),
        ({"lora": {"rank": 0}}, "above 0"),
        ({"lora": {"rank": 2, "alpha": 0}}, "above 0"),
        ({"lora": {"alpha": 2}}, "has no rank"),
        ({"lora": {"r": 2}}, r"no setting model\.lora\.r\b"),
    ],
)
def test_it_is_refused_with_the_reason(tuning, reason):
    with pytest.raises((UserError, ValueError), match=reason):
        LilmModule(SMALL, **tuning)


class Squashed(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tanh())


class Mixed(Block):
    def __init__(self, config):
        super().__init__(config)
        self.squashed = Squashed(config.n_embd, config.n_embd, bias=False)
        self.biased = nn.Linear(config.n_embd, config.n_embd)
        nn.init.ones_(self.biased.bias)

    def mix(self, x, rotation):
        return self.squashed(self.biased(x))


def test_a_users_layer_is_adapted_only_where_merging_is_exact():
    config = replace(SMALL, n_conv_layers=0, layer_types=[f"{__name__}.Mixed"])
    model, plain = LilmModule(config, lora=LORA).model, LilmModel(config)
    for weight in model.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.1)
    plain.load_state_dict(model.merged(model.state_dict()))
    torch.testing.assert_close(plain(IDS), model(IDS))
    assert hasattr(model.layers[0].biased, "lora_a")


@pytest.mark.parametrize(
    "tuning", [{}, {"train_only": "layers.2,lm_head"}, {"train_only": "*norm*"}, {"lora": LORA}]
)
def test_flops_are_those_that_torch_counts(tuning):
    if "lora" in tuning:  # Or the first layer's first products would need no gradient of the input.
        tuning = tuning | {"train_only": "norm1"}
    # Attention is left out, as torch does not count its kernel on a CPU.
    model = LilmModule(replace(SMALL, n_conv_layers=3), **tuning).model
    with FlopCounterMode(display=False) as counter:
        model(IDS).sum().backward()
    assert model.flops_per_token(12) * IDS.numel() == counter.get_total_flops()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("tuning", [{"lora": LORA}, {"train_only": "layers.1"}])
def test_plan_knows_the_collectives(third_step, monkeypatch, strategy, tuning):  # noqa: F811
    monkeypatch.setattr(test_collectives, "LilmModule", partial(LilmModule, **tuning))
    assert third_step(strategy, 1, Muon, 1, "bf16-mixed")  # It compares them with the plan's.


@pytest.mark.parametrize("by_token", [False, True])
def test_a_frozen_head_takes_no_product_for_its_gradient(by_token):
    counted = []
    for patterns in ("final_norm", "final_norm,lm_head"):
        model = LilmModule(SMALL, train_only=patterns).model
        batch = {"inputs": IDS, "targets": IDS}
        with FlopCounterMode(display=False, custom_mapping=IN_PLACE) as counter:
            loss = token_log_probs(model, batch)[0] if by_token else cross_entropy(model, batch)
            loss.sum().backward()
        counted.append(counter.get_total_flops())
    assert counted[1] - counted[0] == 2 * IDS.numel() * model.head.weight.numel()
