from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lilm_lightning.model import attention


@pytest.mark.parametrize(
    ("device", "major", "dtype", "width", "shares"),
    [
        ("cpu", None, torch.float32, 64, True),
        ("cuda", 9, torch.bfloat16, 64, True),
        ("cuda", 8, torch.float16, 128, True),
        ("cuda", 9, torch.float32, 64, False),
        ("cuda", 7, torch.float16, 64, False),
        ("cuda", 8, torch.bfloat16, 256, False),
    ],
)
def test_keys_are_shared_only_in_a_fused_kernel(monkeypatch, device, major, dtype, width, shares):
    with FakeTensorMode():
        values = torch.empty(1, 4, 2, width, dtype=dtype, device=device)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    assert attention.can_share_keys(values) == shares
