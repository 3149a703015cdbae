"""Packed rows, and what a model should make of them."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from lilm_lightning.model import LilmModel
from lilm_lightning.model.documents import Documents
from lilm_lightning.model.sparse_attention import attend_sparsely, block_mask
from tests import golden

CONFIG = replace(
    golden.CONFIG,
    n_layer=2,
    n_conv_layers=1,
    max_seq_len=512,
    attn_dropout_p=0.0,
    resid_dropout_p=0.0,
)


def build(**options):
    """With large weights, so that a leak shows."""
    torch.manual_seed(0)
    model = LilmModel(replace(CONFIG, **options))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def batch(seed, length=300):
    """Rows of one document, of a few and of many. Their labels come round again."""
    generator = torch.Generator().manual_seed(seed)
    ends = torch.rand(3, length, generator=generator) < torch.tensor([[0], [0.01], [0.2]])
    return torch.randint(CONFIG.vocab_size, ends.shape, generator=generator), ends.cumsum(1) % 2


def one_by_one(model, ids, labels):
    lengths = (row.unique_consecutive(return_counts=True)[1].tolist() for row in labels)
    parts = (part for row, sizes in zip(ids, lengths, strict=True) for part in row.split(sizes))
    return torch.cat([model(part[None])[0] for part in parts]).unflatten(0, ids.shape)


def with_gradients(model, ids, labels, packed=True):
    logits = model(ids, documents=labels) if packed else one_by_one(model, ids, labels)
    loss = F.cross_entropy(logits.mT, ids.flip(1))
    return [logits, loss, *torch.autograd.grad(loss, list(model.parameters()))]


def assert_same(found, expected, tolerance=1e-5):
    assert max(golden.error(*pair) for pair in zip(found, expected, strict=True)) < tolerance


def check_sparse_dropout(device, length=256):
    torch.manual_seed(0)
    packed = Documents(batch(0, length)[1].to(device))
    q, k, v = (
        torch.randn(3, length, heads, length, device=device, requires_grad=True)
        for heads in (2, 1, 1)
    )

    def dropped(values):
        torch.manual_seed(1)
        return attend_sparsely(q, k, values, block_mask(packed.starts), 0.25).transpose(1, 2)

    # As wide as it is long, so that identity values show the weights themselves.
    identity = torch.eye(length, device=device)[None, :, None].repeat(3, 1, 1, 1)
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / length**0.5
    weights = scores.masked_fill(~packed.visible()[:, None], -torch.inf).softmax(-1)
    kept = dropped(identity.requires_grad_()) > weights / 2
    assert abs(kept[weights > 0].float().mean() - 0.75) < 0.01
    # Neighbours, and the corners of a square, share no fate.
    fates = kept[0, :, length // 2 :, : length // 2].float() - 0.75
    pairs = fates[:, 1:] * fates[:, :-1]
    assert max(abs(pairs.mean()), abs((pairs[..., 1:] * pairs[..., :-1]).mean())) < 0.005
    outputs = dropped(v), (weights * kept / 0.75) @ v.transpose(1, 2)
    direction = torch.randn_like(outputs[0])
    assert_same(*([out, *torch.autograd.grad(out, (q, k, v), direction)] for out in outputs), 1e-4)
