from dataclasses import replace

import pytest
import torch

from lilm_lightning.model import LilmConfig, LilmModel

CONFIG = LilmConfig(
    vocab_size=32, n_layer=2, n_conv_layers=1, n_embd=16, n_head=2, kv_heads=1,
    intermediate_size=24, max_seq_len=8,
)  # fmt: skip
CHANGES = {"attn_dropout_p": 0.4, "resid_dropout_p": 0.3, "rope_theta": 5.0, "max_seq_len": 16}


def logits(model):
    torch.manual_seed(0)
    return model(torch.arange(model.config.max_seq_len)[None])


@pytest.mark.parametrize("key", CHANGES)
def test_a_reconfigured_model_is_the_one_built_that_way(key):
    model, changed = LilmModel(CONFIG), replace(CONFIG, **{key: CHANGES[key]})
    built = LilmModel(changed)
    built.load_state_dict(model.state_dict())
    before = logits(model)
    model.reconfigure(changed)
    assert torch.equal(logits(model), logits(built))
    assert not torch.equal(logits(model), before)


def test_a_change_of_shape_is_refused():
    with pytest.raises(ValueError, match="Only attn_dropout_p"):
        LilmModel(CONFIG).reconfigure(replace(CONFIG, n_embd=32))
