"""Trying a user's mixer or feed-forward network before it trains.

A layer that peeks ahead would win every study. So a copy of each is run on random tokens, some of
them are changed, and no output may move that should not see them. Its packed and cached paths must
agree with the plain one.
"""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lilm_lightning import hardware
from lilm_lightning.data import LilmDataModule
from lilm_lightning.errors import UserError
from lilm_lightning.model import Cache, LilmConfig
from lilm_lightning.model.documents import Documents
from lilm_lightning.model.layers import Block, split_terms, users_prefix
from lilm_lightning.model.rope import rotation_at
from lilm_lightning.model.user_layers import (
    build_on_cpu,
    describe_layer,
    first_identical,
    seeded,
    trial_tokens,
)

# Of what the layer adds to a token. An FFT or a shared maximum leaks rounding errors far below it.
_LEAK = 1e-4
# The same, between two ways to work out one thing.
_DISAGREEMENT = 2e-3
# Up to this length, every position is tried as the first that changes.
_SHORT = 128
# A weight beyond this may hold a gate shut at first, which training can then open.
_SHUT = 4.0
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def check_layers(config: LilmConfig, data: LilmDataModule, device: torch.device) -> None:
    """Try the user's layers at each length that the prepared data has. This changes no state."""
    packs = data.isolate_documents
    if packs is None:
        packs = any(text.is_packed for text in data.prepared.train.values())
    for length, stage in {stage.seq_len: stage for stage in data.timeline.stages}.items():
        _check_at_length(replace(config, **stage.model), length, device, packs=packs)


def _check_at_length(config: LilmConfig, length: int, device: torch.device, *, packs: bool) -> None:
    device = torch.device("cpu") if device.type == "meta" else device
    for index in sorted(set(first_identical(config))):
        if users_prefix(config, index) is None:
            continue
        with _exact_and_isolated(device), torch.no_grad():
            try:
                _Trial(config, index, length, device).check(packs)
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                frames = traceback.extract_tb(error.__traceback__)
                outside = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
                where = "".join(traceback.format_list(outside[-2:]))
                raise UserError(
                    f"{_subject(config, index)} fails when it is tried: {error}\n{where.rstrip()}"
                ) from error


def _subject(config: LilmConfig, index: int) -> str:
    part = "feed-forward network" if users_prefix(config, index) == "mlp." else "mixer"
    return f"The {part} {describe_layer(config, index)}"


@contextmanager
def _exact_and_isolated(device: torch.device) -> Iterator[None]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)


class _Trial:
    """A copy of the layer with disturbed weights, as zeros at the start could hide a leak."""

    def __init__(self, config: LilmConfig, index: int, length: int, device: torch.device) -> None:
        self.config, self.kind, self.device = config, config.layer_kinds[index], device
        self.subject = _subject(config, index)
        self.generator = torch.Generator().manual_seed(0)
        self.x = self._noise(2, length, config.n_embd)
        # With a common part, which no mean over time averages away.
        self.other = self._noise(*self.x.shape) + self._noise(config.n_embd)
        # A recurrence may blow up under much noise, or under any in what it starts with.
        for in_zeros, in_others in ((0.5, 0.5), (0.5, 0.02), (0.1, 0.0)):
            self.layer = build_on_cpu(config, index, seed=0)[0].to(device)
            # A frozen one, such as a mask, stays what it is.
            self.weights = [weight for weight in self.layer.parameters() if weight.requires_grad]
            for weight in self.weights:
                fan_in = weight[0].numel() if weight.ndim > 1 else 4
                spread = (in_others if weight.any() else in_zeros) / fan_in**0.5
                weight.add_(spread * self._noise(*weight.shape))
            self.buffers = {name: value.clone() for name, value in self.layer.named_buffers()}
            self.layer.mlp.register_forward_hook(self._require_same_shape)
            if self._is_finite():
                return
        raise UserError(f"{self.subject} gives inf or NaN on {length:,} random tokens.")

    def _require_same_shape(self, _: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        """Refuse a feed-forward network's output of another shape, which might even broadcast."""
        found, wanted = tuple(split_terms(output)[0].shape), tuple(inputs[0].shape)
        if found != wanted:
            raise UserError(f"{self.subject} maps {wanted} to {found}.\nGive the same shape.")

    def _is_finite(self) -> bool:
        return bool(self.added(self.x).square().isfinite().all())

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device)

    def added(self, x: Tensor, positions: Tensor | None = None, *rest: Any) -> Tensor:
        """What the layer adds to `x`, with the same buffers and random draws each time."""
        for name, value in self.buffers.items():
            path, _, leaf = name.rpartition(".")
            if (owner := self.layer.get_submodule(path)).get_buffer(leaf).shape == value.shape:
                setattr(owner, leaf, value.clone())
        hardware.seed_device(self.device, 0)
        positions = torch.arange(x.size(1), device=x.device) if positions is None else positions
        rotation = rotation_at(positions, self.config)
        tokens = self.layer.tokens_for("forward", trial_tokens(x, self.config))
        with seeded(0):
            out, terms = split_terms(self.layer(x.clone(), rotation, *(rest or [None]), **tokens))
        if not isinstance(terms, dict) or not all(map(_is_scalar, terms.values())):
            raise UserError(
                f"{self.subject} gives loss terms of the wrong form.\nReturn the output and a "
                "dict, in which each term is a mean: a tensor with no dimension."
            )
        self.terms = terms
        return out - x

    def _require_mean_terms(self) -> None:
        """Refuse a loss term that doubles with the rows, as it would with the micro-batch."""
        self.added(self.x)
        once = self.terms
        self.added(self.x.repeat(2, 1, 1))
        for name, term in once.items():
            if term != 0 and abs(self.terms[name] / term - 2) < 0.2:
                raise UserError(
                    f"{self.subject} gives its term {name!r} as a sum over the rows.\n"
                    "Give a mean, or it would depend on the micro-batch size."
                )

    def check(self, packs: bool) -> None:
        if self.terms:
            self._require_mean_terms()
        self._require_always_causal(packs)
        if packs:
            self._require_documents_apart()
        self._require_same_decoding()
        if shut := [weight for weight in self.weights if (weight.abs() > _SHUT).any()]:
            for weight in shut:
                weight.clamp_(-1, 1)
            if self._is_finite():
                self._require_always_causal(packs)

    def _require_always_causal(self, packs: bool) -> None:
        for trains in (True, False):
            self.layer.train(trains)
            self._require_causal(packed=False)
            if packs and self.layer.knows_documents:
                self._require_causal(packed=True)

    def _require_causal(self, packed: bool) -> None:
        x, length = self.x, self.x.size(1)
        whole = Documents(x.new_zeros(x.shape[:2]))
        positions, rest = (whole.positions, (None, whole)) if packed else (None, ())
        when = f"in {'training' if self.layer.training else 'evaluation'}"
        when += ", in mix_documents" if packed else ""
        before = self.added(x, positions, *rest)
        for row in (0, 1):
            changed = x.clone()
            changed[1 - row] = self.other[1 - row]
            if _changed(self.added(changed, positions, *rest), before, _LEAK)[row].any():
                raise UserError(
                    f"{self.subject} is not causal: {when}, one row of a batch depends on "
                    "another, or on an earlier call.\nTake no statistics over the batch, as "
                    "BatchNorm does, and keep no state outside the cache."
                )
        columns = torch.arange(length, device=x.device)
        for pair in _cuts(length).split(2):
            cuts = pair.expand(2).to(x.device)
            is_later = columns >= cuts[:, None]
            after = self.added(self.other.where(is_later[..., None], x), positions, *rest)
            for row, token in (_changed(after, before, _LEAK) & ~is_later).nonzero()[:1].tolist():
                raise UserError(
                    f"{self.subject} is not causal: {when}, its output at token {token} "
                    f"changes with the tokens from {int(cuts[row])} on.\nIt would read the answer. "
                    "Look for padding on the right, a missing mask, or a mean or norm over time."
                )

    def _require_documents_apart(self) -> None:
        self.layer.require_packable()
        length = self.x.size(1)
        rows = [
            sorted({min(end, length) for end in (*ends, length)} - {0})
            for ends in ((1, 3, 8, 15, length // 2), (length // 3, length - 1))
        ]
        columns = torch.arange(length, device=self.device)
        labels = torch.stack(
            [torch.bucketize(columns, columns.new_tensor(r), right=True) for r in rows]
        )
        packed = Documents(labels)
        alone = [
            torch.cat([self.added(part[None])[0] for part in x.tensor_split(ends[:-1])])
            for x, ends in zip(self.x, rows, strict=True)
        ]
        together = self.added(self.x, packed.positions, None, packed)
        leaks = bool(_changed(together, torch.stack(alone), _DISAGREEMENT).any())
        if self.layer.knows_documents:  # In training too, where dropout forbids that comparison.
            self.layer.train()
            is_odd = (labels % 2 == 1)[..., None]
            inputs = self.x, self.other.where(is_odd, self.x)
            first, second = (self.added(x, packed.positions, None, packed) for x in inputs)
            leaks = leaks or bool((_changed(second, first, _LEAK) & ~is_odd[..., 0]).any())
            self.layer.eval()
        if leaks:
            raise UserError(
                f"{self.subject} does not keep documents apart: a packed document gets other "
                "outputs than it has alone.\nmix_documents must agree with mix, which must not "
                "use the row's length. A feed-forward network must treat each token alone."
            )

    def _require_same_decoding(self) -> None:
        has_own = type(self.layer).mix_after is not Block.mix_after
        try:
            problem = self._decoding_problem()
        except (RuntimeError, AssertionError) as error:  # Such as a length that it cannot take.
            problem = f"it fails on a short text ({error})"
        if problem:
            message = f"{self.subject} cannot generate text: {problem}."
            # Those named by `kind` could always train regardless.
            if has_own and "." in self.kind:
                raise UserError(f"{message}\nMend its mix_after, or remove that.")
            rank_zero_warn(message)

    def _decoding_problem(self) -> str | None:
        x = self.x[:, :12]
        expected = self.added(self.x)[:, :12]
        for padding in (0, 2) if x.size(1) > 3 else (0,):
            real = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
            real[0, :padding] = False
            shifted, wanted = (torch.stack((t[0].roll(padding, 0), t[1])) for t in (x, expected))
            cache, found = Cache(), []
            pieces = (tensor.tensor_split([4, 5, 8, 9], dim=1) for tensor in (shifted, real))
            for part, mask in zip(*pieces, strict=True):
                if part.numel():
                    positions = cache.advance(mask, mask if padding else None)
                    found.append(self.added(part, positions, cache.for_layer(0)))
            if (_changed(torch.cat(found, dim=1), wanted, _DISAGREEMENT) & real).any():
                how = "after padding (see cache.real)" if padding else "piece by piece"
                return f"its outputs {how} differ from those for a whole row"
        return None


def _is_scalar(term: Any) -> bool:
    return isinstance(term, Tensor) and term.ndim == 0


def _changed(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Whether each token's output has changed. NaN counts as a change."""
    sizes = expected.norm(dim=-1)
    stayed: Tensor = (found - expected).norm(dim=-1) <= tolerance * sizes.maximum(sizes.median())
    return ~stayed


def _cuts(length: int) -> Tensor:
    """The positions from which tokens are changed: both ends, edges of chunks, and between."""
    if length <= _SHORT:
        return torch.arange(1, max(length, 2))
    edges = {base << shift for base in (1, 3) for shift in range(length.bit_length())}
    cuts = edges | {5, 7, 100, length // 3, length // 2 + 1, length - 2, length - 1}
    return torch.tensor(sorted(cut for cut in cuts if cut < length))
