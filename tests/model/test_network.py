import math

import pytest
import torch
import torch.nn.functional as F

from lilm_lightning import LilmConfig, LilmModel
from tests import golden

NO_DROPOUT = {"attn_dropout_p": 0.0, "resid_dropout_p": 0.0}


def test_the_default_model_has_the_reference_size():
    with torch.device("meta"):
        model = LilmModel(LilmConfig())
    assert sum(p.numel() for p in model.parameters()) == 262_228_992


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("recompute", [True, False])
def test_logits_and_gradients_match_the_reference(native, recompute):
    model = golden.model(use_native_gqa=native, activation_checkpointing=recompute, **NO_DROPOUT)
    logits = model.train()(golden.INPUTS)
    F.cross_entropy(logits.flatten(0, 1), golden.TARGETS.flatten()).backward()
    assert golden.error(logits, golden.TENSORS["logits"]) < 1e-5
    golden.assert_gradients_match(model)


def test_no_position_sees_a_later_token():
    model = golden.model()
    before = model(golden.INPUTS)
    for position in range(golden.INPUTS.size(1)):
        changed = golden.INPUTS.clone()
        changed[:, position] = (changed[:, position] + 1) % golden.CONFIG.vocab_size
        after = model(changed)
        assert torch.equal(after[:, :position], before[:, :position])
        assert not torch.equal(after[:, position], before[:, position])


def test_a_sequence_shorter_than_the_kernel():
    logits = golden.model()(golden.INPUTS[:, :2])
    assert golden.error(logits, golden.TENSORS["logits"][:, :2]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_rope_survives_a_dtype_cast(dtype):
    model = golden.model().to(dtype)
    assert golden.error(model(golden.INPUTS).float(), golden.TENSORS["logits"]) < 0.05
    model.float().load_state_dict(golden.WEIGHTS)
    assert golden.error(model(golden.INPUTS), golden.TENSORS["logits"]) < 1e-5


def test_rope_survives_the_meta_device():
    with torch.device("meta"):
        model = LilmModel(golden.CONFIG)
    model.to_empty(device="cpu").load_state_dict(golden.WEIGHTS)
    assert golden.error(model.eval()(golden.INPUTS), golden.TENSORS["logits"]) < 1e-5


@pytest.mark.parametrize("kind", list(NO_DROPOUT))
def test_each_dropout_acts_in_training_only(kind):
    model = golden.model(**{**NO_DROPOUT, kind: 0.3})
    assert golden.error(model(golden.INPUTS), golden.TENSORS["logits"]) < 1e-5
    assert golden.error(model.train()(golden.INPUTS), golden.TENSORS["logits"]) > 1e-2


def test_recomputation_saves_memory_and_replays_the_dropout_masks():
    def run(recompute):
        model = golden.model(activation_checkpointing=recompute).train()
        saved = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            logits = model(golden.INPUTS)
        logits.square().mean().backward()
        return model.embed_tokens.weight.grad, sum(t.numel() for t in saved)

    (plain, plain_size), (recomputed, recomputed_size) = run(False), run(True)
    assert torch.equal(plain, recomputed)
    assert recomputed_size < plain_size / 4


def test_initial_weights(capfd):
    torch.manual_seed(0)
    config = LilmConfig(vocab_size=300, n_layer=2, n_conv_layers=1, n_embd=512)
    for name, weight in LilmModel(config).state_dict().items():
        if "norm" in name:
            assert weight.eq(1).all()
        elif name.endswith("bias"):
            assert weight.eq(0).all()
        else:
            ends_branch = name.split(".")[-2] in ("o_proj", "w_down", "conv_proj")
            expected = 0.02 / math.sqrt(2 * config.n_layer) if ends_branch else 0.02
            assert weight.std().item() == pytest.approx(expected, rel=0.05), name
    assert capfd.readouterr() == ("", "")


def test_a_sequence_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="max_seq_len"):
        golden.model()(torch.zeros(1, 33, dtype=torch.long))


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"n_layer": 4}, "n_conv_layers"),
        ({"n_conv_layers": -1}, "n_conv_layers"),
        ({"n_embd": 1000}, "n_embd"),
        ({"n_embd": 48}, "n_embd"),
        ({"kv_heads": 3}, "kv_heads"),
        ({"n_head": 0}, "n_head"),
        ({"kernel_size": 0}, "kernel_size"),
        ({"vocab_size": 10.5}, "vocab_size"),
        ({"attn_dropout_p": 1.0}, "attn_dropout_p"),
        ({"resid_dropout_p": -0.1}, "resid_dropout_p"),
        ({"rope_theta": float("nan")}, "rope_theta"),
    ],
)
def test_an_impossible_config_names_its_field(changes, field):
    with pytest.raises(ValueError, match=f"^{field} is "):
        LilmConfig(**changes)
