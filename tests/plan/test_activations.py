from dataclasses import replace

import pytest
import torch

from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.layers import Block, BranchOutput
from lilm_lightning.model.rope import rotation_at
from lilm_lightning.plan.activations import layer_bytes, lookup_bytes, mixer_bytes, pass_bytes
from lilm_lightning.plan.devices import Layout

CONFIG = LilmConfig(vocab_size=9, n_layer=1, n_conv_layers=1, n_embd=128, n_head=4, kv_heads=2)
CONFIG.intermediate_size = 192
LENGTH = 128


class Quadratic(Block, kind="quadratic"):
    def __init__(self, config):
        super().__init__(config)
        self.out = BranchOutput(config.n_embd, config.n_embd)

    def mix(self, x, rotation):
        return self.out((x @ x.mT).softmax(-1).tril() @ x)


class InFloat32(Quadratic):
    def __init__(self, config, rounds=8):
        super().__init__(config)
        self.rounds = rounds

    def mix(self, x, rotation):
        for _ in range(self.rounds):
            x = x.float().cumsum(1).tanh()
        return self.out(x)


class Fused(Quadratic):
    def mix(self, x, rotation):
        heads = x.unflatten(2, (4, -1)).transpose(1, 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            heads, heads, heads, is_causal=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Wide(torch.nn.Sequential):
    def __init__(self, config):
        width = config.n_embd
        super().__init__(
            torch.nn.Linear(width, 9 * width), torch.nn.GELU(), BranchOutput(9 * width, width)
        )


def really_kept(config, precision, rows):
    layer, saved = LilmModel(config).layers[0], []
    x = torch.randn(rows, LENGTH, config.n_embd, requires_grad=True)
    rotation = rotation_at(torch.arange(LENGTH), config)
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor),
        torch.autocast("cpu", enabled="mixed" in precision),
    ):
        layer(x, rotation)
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}.values()
    )


@pytest.mark.parametrize(
    ("kind", "options", "precision"),
    [
        ("conv", {}, "32-true"),
        ("conv", {}, "bf16-mixed"),
        ("conv", {"conv_gating": True, "resid_dropout_p": 0}, "32-true"),
        ("attention", {}, "32-true"),
        ("attention", {"qk_norm": True}, "bf16-mixed"),
        ("attention", {"attn_dropout_p": 0, "use_native_gqa": False}, "32-true"),
        ("conv", {"feed_forward": f"{__name__}.Wide"}, "32-true"),
        ("attention", {"feed_forward": f"{__name__}.Wide"}, "bf16-mixed"),
        ("quadratic", {}, "32-true"),
        ("quadratic", {}, "bf16-mixed"),
        (f"{__name__}.InFloat32", {}, "bf16-mixed"),
        (f"{__name__}.Fused", {}, "32-true"),
    ],
)
def test_the_count_is_what_a_real_layer_saves_for_the_backward_pass(kind, options, precision):
    config = replace(CONFIG, layer_types=[kind], **options)
    mixer = mixer_bytes(config, 0, LENGTH, precision, compiles=False)
    # The difference leaves out the weights, which are saved too.
    one_row = really_kept(config, precision, 2) - really_kept(config, precision, 1)
    counted = LENGTH * layer_bytes(config, mixer, precision, compiles=False)
    assert counted == pytest.approx(one_row, rel=0.02)


def kept_for_a_token(config, *, isolates=False):
    """By the whole model, in float32."""

    def kept(rows):
        ids, saved = torch.zeros(rows, LENGTH, dtype=torch.long), []
        documents = (torch.arange(LENGTH) // 40).expand_as(ids) if isolates else None
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
            LilmModel(config)(ids, documents=documents)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in saved}
        return sum(storage.nbytes() for storage in storages.values())

    return (kept(2) - kept(1)) / LENGTH


def test_lookups_and_isolated_documents_add_what_is_counted_for_them():
    plain, tables = kept_for_a_token(CONFIG), replace(CONFIG, match_length=3, bigram_rows=50)
    added = kept_for_a_token(tables) - plain
    assert lookup_bytes(tables, "32-true") == pytest.approx(added, rel=0.05)
    apart, together = (
        mixer_bytes(CONFIG, 0, LENGTH, "32-true", compiles=False, isolates=isolates)
        for isolates in (True, False)
    )
    added = kept_for_a_token(CONFIG, isolates=True) - plain
    assert apart - together == pytest.approx(added, rel=0.05)


def test_one_class_is_counted_under_each_of_its_arguments():
    def peak(*rounds):
        kinds = [
            {"class_path": f"{__name__}.InFloat32", "init_args": {"rounds": n}} for n in rounds
        ]
        config = replace(CONFIG, n_layer=2, layer_types=kinds)
        layout = Layout("cpu", "single", 1, 1, "32-true")
        return pass_bytes(LilmModel(config), config, (1, LENGTH), layout, compiles=False).peak

    assert peak(9, 1) == peak(5, 5) > peak(1, 1)
