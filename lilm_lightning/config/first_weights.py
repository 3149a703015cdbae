"""What `model.init_from` leads to, and the defaults that follow. It is looked up here, once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from jsonargparse import Namespace

from lilm_lightning.checkpoints.imported import IMPORTED_TAG
from lilm_lightning.checkpoints.weights import Weights, learnt_with
from lilm_lightning.config.resumption import Resumption
from lilm_lightning.errors import UserError

_GIVEN, _FINGERPRINT = "init_from.given", "init_from.fingerprint"
_USUAL_SEQ_LEN = 2048
# AdamW's own default is for new weights, and would undo much of a model's training.
_FINE_TUNING_RATE = 5e-5


@dataclass
class FirstWeights:
    #: As the user typed it. None if the run starts from none.
    typed: str | None
    resumption: Resumption
    root: Path
    _weights: Weights | None = None
    #: Those of the run that goes on or starts again, if it began with these weights.
    _tags: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, config: Namespace, resumption: Resumption, root: Path) -> Self:
        init_from, tags = config.model.init_from, resumption.start_tags()
        if imported := resumption.imported:
            if init_from not in (None, config.ckpt_path, imported.pinned):
                raise _both()
            return cls(config.ckpt_path, resumption, root, Weights.of_imported(imported))
        # --ckpt_path may have named the model, and now names the run.
        typed = init_from or (tags.get(_GIVEN) if IMPORTED_TAG in tags else None)
        return cls(typed, resumption, root, None, tags)

    def weights(self) -> Weights | None:
        """Whatever it was typed as, one file or folder."""
        if self._weights is None and self.typed:
            before = self.resumption.settings.get("model", {}).get("init_from")
            # A run that starts again takes the file that it took, not its parent's newest.
            name = before if self.typed == self._tags.get(_GIVEN) else self.typed
            self._tags = self._tags if name == before else {}
            self._weights = Weights.find(name, self.root)
        return self._weights

    def tags(self) -> dict[str, str]:
        """For a run from these weights."""
        if not (weights := self.weights()):
            return {}
        if _FINGERPRINT not in self._tags:
            self._tags[_FINGERPRINT] = weights.fingerprint()
        return {_GIVEN: str(self.typed)} | weights.descent() | self._tags

    def require_unchanged(self) -> None:
        if (weights := self.weights()) and weights.fingerprint() != self.tags()[_FINGERPRINT]:
            raise UserError(
                f"model.init_from ({weights}) has changed since the run began.\n"
                "Restore it, or start a new run without --ckpt_path."
            )

    def require_none_but(self, began_with: str | None, tags: dict[str, str]) -> None:
        """Beside a checkpoint, `init_from` can only be what its run began with."""
        if self.typed not in (None, began_with, tags.get(_GIVEN), self._tags.get(_GIVEN)):
            raise _both()

    def imported_name(self) -> str | None:
        weights = self._weights
        return weights.imported.short_name if weights and weights.imported else None

    def defaults(self, command: str, optimizer: str) -> dict[str, Any]:
        """The layer that goes under all others. `optimizer` is the class that they choose."""
        weights: Weights | None
        if checkpoint := self.resumption.checkpoint:  # The run may have outlived its first weights.
            if not self.resumption.settings["model"].get("init_from"):
                return {}
            weights = Weights(checkpoint.path, checkpoint)
            config = self.resumption.settings["model"]["config"]
        elif not ((weights := self.weights()) and (config := weights.config())):
            return {}
        layer: dict[str, Any] = {"model.config": learnt_with(config)}
        if tokenizer := weights.tokenizer_setting():
            layer["data.tokenizer"] = tokenizer
        if weights.descent():
            # Such models are trained without dropout, and for a length that their config states.
            longest = config["max_seq_len"]
            own = {"attn_dropout_p": 0.0, "resid_dropout_p": 0.0, "max_seq_len": longest}
            layer["model.config"] |= own
            usual = min(longest, _USUAL_SEQ_LEN)
            layer["data.seq_len"] = checkpoint.settings["data"]["seq_len"] if checkpoint else usual
            if command == "test" and weights.imported:
                layer["data.micro_batch_size"] = 1  # Nobody has chosen one that fits this model.
            if optimizer.endswith(".AdamW"):
                layer["model.optimizer.lr"] = _FINE_TUNING_RATE
        return layer


def _both() -> UserError:
    return UserError("model.init_from and --ckpt_path both give weights. Drop one.")
