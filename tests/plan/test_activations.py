from dataclasses import replace

import pytest
import torch

from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.layers import Block, BranchOutput
from lilm_lightning.model.rope import rotation_at
from lilm_lightning.plan.activations import layer_bytes, lookup_bytes, mixer_bytes

CONFIG = LilmConfig(vocab_size=9, n_layer=1, n_conv_layers=1, n_embd=128, n_head=4, kv_heads=2)
CONFIG.intermediate_size = 192
LENGTH = 128


class Quadratic(Block, kind="quadratic"):
    def __init__(self, config):
        super().__init__(config)
        self.out = BranchOutput(config.n_embd, config.n_embd)

    def mix(self, x, rotation):
        return self.out((x @ x.mT).softmax(-1).tril() @ x)


def really_kept(config, precision, rows):
    layer, saved = LilmModel(config).layers[0], []
    x = torch.randn(rows, LENGTH, config.n_embd, requires_grad=True)
    rotation = rotation_at(torch.arange(LENGTH), config.head_dim, config.rope_theta)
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
        ("quadratic", {}, "32-true"),
    ],
)
def test_the_count_is_what_a_real_layer_saves_for_the_backward_pass(kind, options, precision):
    config = replace(CONFIG, layer_types=[kind], **options)
    with torch.device("meta"):
        layer = LilmModel(config).layers[0]
    mixer = mixer_bytes(config, kind, layer, LENGTH, precision, compiles=False)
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
        mixer_bytes(CONFIG, "conv", None, LENGTH, "32-true", compiles=False, isolates=isolates)
        for isolates in (True, False)
    )
    added = kept_for_a_token(CONFIG, isolates=True) - plain
    assert apart - together == pytest.approx(added, rel=0.05)
