from dataclasses import replace

import pytest
import torch

from lilm_lightning.model import Cache, LilmModel
from tests import golden, mixers  # noqa: F401 - registers their kinds

CONFIG = replace(golden.CONFIG, n_layer=2, layer_types=["decayed", "attention"])


def seeded(seed, config=CONFIG):
    torch.manual_seed(seed)
    return LilmModel(config)


def test_a_mixer_keeps_its_own_start_but_for_linear_weights():
    layer = seeded(0).layers[0]
    assert layer.inner.weight.eq(1).all() and layer.gate.bias.eq(2).all()
    assert layer.rates.min() >= 1 and layer.signs.abs().eq(1).all()
    assert layer.fading[[0, -1]].tolist() == [1, 0.5] and layer.filter.conv.bias.eq(0).all()
    for weight in (layer.gate.weight, layer.filter.conv.weight):
        assert weight.std().item() == pytest.approx(0.02, rel=0.25)


def test_what_is_saved_follows_the_seed_and_the_rest_is_always_the_same():
    first, again, other = seeded(0), seeded(0), seeded(1)
    torch.testing.assert_close(first.state_dict(), again.state_dict(), rtol=0, atol=0)
    for name in ("rates", "signs"):
        assert not torch.equal(getattr(first.layers[0], name), getattr(other.layers[0], name))
    assert torch.equal(first.layers[0].features, other.layers[0].features)


@pytest.mark.parametrize("assign", [False, True])
def test_a_mixer_survives_the_meta_device(assign):
    trained = seeded(0).eval()
    with torch.device("meta"):
        model = LilmModel(CONFIG).eval()
    assert all(parameter.is_meta for parameter in model.parameters())
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(trained.state_dict(), assign=assign)
    assert torch.equal(model(golden.INPUTS), trained(golden.INPUTS))
    # Its mix_after calls the cache by another name.
    torch.testing.assert_close(model(golden.INPUTS, cache=Cache()), trained(golden.INPUTS))


def test_a_mixer_follows_a_new_dropout_and_length():
    changed = replace(CONFIG, attn_dropout_p=0.5, max_seq_len=48)
    model, built, outputs = seeded(0), seeded(0, changed), []
    model.reconfigure(changed)
    for each in (model, built):
        torch.manual_seed(0)
        outputs.append(each(torch.arange(48)[None]))
    assert torch.equal(*outputs)


def test_a_length_that_would_change_saved_shapes_is_refused():
    config = replace(CONFIG, layer_types=["learned_positions"])
    with pytest.raises(ValueError, match="Learned would change the shape of table"):
        LilmModel(config).reconfigure(replace(config, max_seq_len=48))


def test_decoding_keeps_away_from_cudnn_and_training_does_not():
    model, enabled = golden.model(), []
    model.layers[-1].register_forward_hook(
        lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    for cache in (None, Cache(), None):
        model(golden.INPUTS, cache=cache)
    assert enabled == [True, False, True]
