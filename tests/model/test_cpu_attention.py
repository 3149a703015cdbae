import pytest
import torch
import torch.nn.functional as F

from lilm_lightning.model.cpu_attention import attend_in_blocks


def seeded(q, k, v, p=0.25):
    torch.manual_seed(1)
    return attend_in_blocks(q, k, v, p)


@pytest.mark.parametrize("length", [1, 7, 150])
def test_it_is_attention_with_a_quarter_of_the_weights_dropped(length):
    torch.manual_seed(0)
    # As wide as it is long, so that identity values show the weights themselves.
    q, k, v = (
        torch.randn(2, length, heads, length, dtype=torch.float64, requires_grad=True)
        for heads in (4, 2, 2)
    )
    identity = torch.eye(length, dtype=torch.float64)[None, :, None].expand_as(v)
    heads = [tensor.transpose(1, 2) for tensor in (q, k, identity)]
    weights = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    kept = seeded(q, k, identity).transpose(1, 2) != 0
    expected = (weights * kept / 0.75) @ v.transpose(1, 2).repeat_interleave(2, dim=1)

    actual = seeded(q, k, v).transpose(1, 2)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(out, (q, k, v), direction) for out in (actual, expected)]
    torch.testing.assert_close(*gradients)
    if length == 150:
        assert kept[weights > 0].double().mean().item() == pytest.approx(0.75, abs=0.01)
        assert not torch.equal(kept[0, 0], kept[0, 1])


def test_bfloat16_is_as_close_to_float64_as_its_own_rounding_allows():
    torch.manual_seed(0)
    narrow = [torch.randn(2, 300, n, 16).bfloat16().requires_grad_() for n in (4, 2, 2)]
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    heads = [tensor.transpose(1, 2) for tensor in wide]
    exact = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)
    state, direction = torch.get_rng_state(), narrow[0].detach()
    ours = attend_in_blocks(*narrow, 0)
    assert torch.get_rng_state().equal(state)
    found = ours, *torch.autograd.grad(ours, narrow, direction)
    expected = exact, *torch.autograd.grad(exact, wide, direction.double())
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual - wanted).norm() < 2 * torch.finfo(torch.bfloat16).eps * wanted.norm()
