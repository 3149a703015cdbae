"""What one of our own exports says of itself, for a run that starts from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lilm_lightning.checkpoints.hub.tokenizer import has_tokens_of
from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.published import load_pretrained
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError

EXPORT_FORMAT = 2
#: A key of config.json. It has the model_type of the imported model that the weights descend from.
DESCENT = "imported_model_type"
WAY_BACK = "Start from the run that it came from, or from an export with --format lilm."


def check_export_format(config: dict[str, Any], where: object) -> None:
    if isinstance(found := config.get("export_format"), int) and found > EXPORT_FORMAT:
        raise UserError(
            f"{where} is an export of format {found}, and this release reads up to "
            f"{EXPORT_FORMAT}.\nUpgrade lilm_lightning."
        )


def refuse_gguf(path: Path) -> None:
    if path.suffix.lower() == ".gguf" and path.is_file():
        raise UserError(f"{path} is a GGUF, which is written but never read.\n{WAY_BACK}")


@dataclass
class ExportedTokenizer:
    """Its files give the ids of the original, and only the fingerprint tells which that was."""

    own: Tokenizer
    fingerprint: str | None

    @classmethod
    def read(cls, folder: Path, fingerprint: str | None) -> Self:
        own = load_pretrained(str(folder))
        has_learned_it = own.own_template and own.own_template.stop_tokens
        return cls(own.with_chat(own.own_template) if has_learned_it else own, fingerprint)

    @property
    def was_bytes(self) -> bool:
        return self._as_original(ByteTokenizer()) is not None

    def in_place_of(self, given: Tokenizer) -> Tokenizer | None:
        """With the template and the control tokens that the model has. None if it is another."""
        own = self.own
        if original := self._as_original(given):
            return original
        # One `bpe:SIZE` learns other merges from other text. A checkpoint overrules it too.
        control = len(own.chat.control_tokens) if own.chat else 0
        is_same_setting = given.trained and 0 <= own.vocab_size - given.vocab_size <= control
        return own if is_same_setting or has_tokens_of(own, given) else None

    def _as_original(self, given: Tokenizer) -> Tokenizer | None:
        own = self.own
        size = given.vocab_size if given.fingerprint == self.fingerprint else own.vocab_size
        new = [own.spelling(token) for token in range(given.vocab_size, size)]
        if not own.added_vocabulary.keys() >= set(new):
            return None
        if (whole := given.extended(new)).fingerprint != self.fingerprint:
            return None
        original = whole.with_chat(own.chat)
        original.end_tokens, original.closing_token = own.end_tokens, own.closing_token
        return original
