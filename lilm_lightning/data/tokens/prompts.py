"""The ids that a model is asked to continue."""

from lilm_lightning.data.tokens.tokenizer import Tokenizer
from lilm_lightning.errors import UserError


def document_start(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode text as the start of a document, which in training follows an end-of-text token."""
    return [tokenizer.eot_id, *tokenizer.encode(text)]


def require_plain(tokenizer: Tokenizer, text: str) -> None:
    """Refuse a prompt in the model's chat template, whose control tokens would be spelt out."""
    chat = tokenizer.chat
    # The start and the end of a text, such as <s>, occur in plain text too.
    for token in sorted({*chat.control_tokens} - {*chat.variables.values()}) if chat else ():
        if token in text:
            raise UserError(
                f"The prompt holds the chat template's {token}, which plain text would spell out."
                "\nLeave the template out, and ask with `lightning chat`, with "
                "`lilm_lightning.release.answer`, or with `evaluate` without --no_template. "
                "`release.score` takes messages too."
            )
