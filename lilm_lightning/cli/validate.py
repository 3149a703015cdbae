from lilm_lightning.config.help_text import shows_help
from lilm_lightning.config.launch import evaluate


def command(*settings: str) -> int:
    """Score a checkpoint on the validation text. The data's settings are by default its own."""
    if shows_help("validate", command.__doc__, settings):
        return 0
    return evaluate("validate", list(settings))
