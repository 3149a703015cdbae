"""Keeping passwords out of what is shown and saved."""

import re
from typing import Any

# Up to the last @, since people paste passwords that hold an unescaped @, / or #.
_PASSWORD_IN_URL = re.compile(r"(://[^\s:/]*:)\S*@")
_SECRET_IN_QUERY = re.compile(
    r"([?&;][\w-]*(?:password|passwd|pwd|secret|token|signature|sig|key)=)[^\s&;]*", re.IGNORECASE
)


def redact(value: Any) -> Any:
    """The same text, or nest of lists and dicts, with the passwords of its URLs starred out."""
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact(item) for item in value]
    if isinstance(value, str):
        return _SECRET_IN_QUERY.sub(r"\1***", _PASSWORD_IN_URL.sub(r"\1***@", value))
    return value
