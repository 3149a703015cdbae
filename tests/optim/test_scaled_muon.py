import pytest
import torch
import torch.nn.functional as F

from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.optim import Muon, ScaledMuon, parameter_groups

IDS = torch.randint(64, (8, 17), generator=torch.Generator().manual_seed(0))


def build(width, **options):
    torch.manual_seed(0)
    shape = {"n_embd": width, "n_head": width // 16, "intermediate_size": 2 * width}
    shape |= {"vocab_size": 64, "n_layer": 2, "n_conv_layers": 1, "kv_heads": width // 32}
    return LilmModel(LilmConfig(**shape | {"init": "scaled"} | options)).eval()


def size_of_logits(model, kind, lr):
    optimizer = kind(parameter_groups(model), lr=lr)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(IDS[:, :-1]).mT, IDS[:, 1:]).backward()
        optimizer.step()
    return model(IDS[:, :-1]).std().item()


def test_steps_move_the_logits_alike_at_any_width():
    scaled = [size_of_logits(build(width), ScaledMuon, 0.01) for width in (32, 256)]
    plain = [size_of_logits(build(width), Muon, 0.003) for width in (32, 256)]
    assert 0.7 < scaled[1] / scaled[0] < 1.4
    assert plain[1] / plain[0] > 5


def test_each_role_has_its_rate_and_only_matrices_decay():
    model = build(64, bigram_rows=5, match_length=2)
    optimizer = ScaledMuon(parameter_groups(model), lr=0.1, gain_ratio=0.2, weight_decay=0.5)
    settings = {
        weight: (pytest.approx(group["lr"]), group["weight_decay"])
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    assert len(settings) == len(list(model.parameters()))
    assert settings[model.layers[0].mlp.w_up.weight] == (0.1, 0.5)
    assert settings[model.embed_tokens.weight] == settings[model.lookups.bigrams.weight] == (1.5, 0)
    assert settings[model.head.weight] == (0.1, 0)
    for gains in (model.lookups.gains, model.final_norm.weight, model.layers[0].conv1d.conv.weight):
        assert settings[gains] == (0.02, 0)


def test_a_tied_embedding_takes_the_heads_rate():
    model = build(128, init="fixed", tie_embeddings=True)
    groups = ScaledMuon(parameter_groups(model), lr=0.1).param_groups
    assert [g["lr"] for g in groups if any(w is model.head.weight for w in g["params"])] == [0.05]


def test_a_scaled_model_starts_with_even_odds_and_cannot_be_tied():
    assert not build(32)(IDS).any()
    with pytest.raises(ValueError, match="tie_embeddings"):
        build(32, tie_embeddings=True)
