"""The ids that a model is asked to continue."""

from lilm_lightning.data.tokens.tokenizer import Tokenizer


def document_start(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode text as the start of a document, which in training follows an end-of-text token."""
    return [tokenizer.eot_id, *tokenizer.encode(text)]
