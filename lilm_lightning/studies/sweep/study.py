"""A study: its variants, the layers that make each, and the values that they may be tuned to."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

from lilm_lightning.config.yaml_file import flatten

Settings = dict[str, Any]

# Values are tuned on a seed of their own. On a compared seed, the luckiest would be chosen.
TUNING_SEED = 1_000_000


@dataclass(frozen=True)
class Range:
    """An interval to search: of integers if both ends are and the setting takes no fractions."""

    low: float
    high: float
    log: bool = False


Space = dict[str, list[Any] | Range]


@dataclass
class Rung:
    """One size of a ladder. A study without a ladder has one rung, without a name."""

    name: str = ""
    settings: Settings = field(default_factory=dict)
    #: Values to try in place of the study's. None if it takes an earlier rung's choice.
    tune: Settings | None = field(default_factory=dict)


def at_rung(name: str, rung: str) -> str:
    return f"{name} at {rung}" if rung else name


def off_rung(name: str, rung: str) -> str:
    return name.removesuffix(at_rung("", rung))


@dataclass
class Variant:
    name: str
    overrides: Settings
    #: The settings to choose for this variant before it is compared.
    space: Space = field(default_factory=dict)
    #: In a ladder, each variant is there once for each rung, whose name ends its own.
    rung: Rung = field(default_factory=Rung)
    #: The rung whose choice it takes, in place of trials of its own.
    tuned_at: str = ""

    @property
    def plain_name(self) -> str:
        return off_rung(self.name, self.rung.name)


@dataclass(frozen=True)
class Search:
    trials: int
    prune: bool


@dataclass
class Study:
    name: str
    #: What all variants share, as layers for `merge`.
    layers: list[Settings]
    seeds: list[int]
    #: The first of each rung is its baseline.
    variants: list[Variant]
    equal: Literal["tokens", "flops"] | None
    #: Without it, every combination in a variant's space is tried.
    search: Search | None
    #: How many of the layers are base files.
    bases: int = 0
    #: Those that its file names.
    metrics: list[str] = field(default_factory=list)

    def baseline_of(self, variant: Variant) -> Variant:
        return next(other for other in self.variants if other.rung == variant.rung)

    def layers_of(self, variant: Variant) -> list[Settings]:
        """The layers that make a variant's settings, from the lowest."""
        bases, own, rung = self.layers[: self.bases], self.layers[self.bases :], variant.rung
        if (size := rung.settings.get("size")) is None:
            return [*self.layers, rung.settings, variant.overrides]
        # The size replaces the base's shape. What the study says of the shape is an exception.
        return [*bases, {"size": size}, *own, rung.settings, variant.overrides]


def combinations(lists: dict[str, Any]) -> list[Settings]:
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def flat_key(key: str) -> str:
    """A key as it is recorded, without `init_args` or `class_path`."""
    (flat,) = flatten({key: None})
    return flat
