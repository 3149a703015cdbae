"""A linear map that uses every core when it decodes a single token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Below this many weights, waking the other threads costs more than they save.
_WORTH_SHARING = 1 << 17


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`. On some CPUs that runs a single row on one thread, but spreads a batch."""
    is_one_row = x.numel() == x.size(-1) and not torch.is_grad_enabled()
    is_large = weight.is_cpu and weight.numel() >= _WORTH_SHARING
    if not (is_one_row and is_large and x.dtype == weight.dtype == torch.float32):
        return F.linear(x, weight)
    threads = torch.get_num_threads()
    if not 1 < threads <= len(weight):
        return F.linear(x, weight)
    even = len(weight) // threads * threads
    shares = weight[:even].unflatten(0, (threads, -1))
    out = torch.bmm(x.reshape(1, 1, -1).expand(threads, 1, -1), shares.mT).view(*x.shape[:-1], -1)
    return out if even == len(weight) else torch.cat((out, F.linear(x, weight[even:])), dim=-1)


class Projection(nn.Linear):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight)
