from lilm_lightning.cli.help_text import shows_help
from lilm_lightning.training.validate import score


def command(*settings: str) -> int:
    """Score a checkpoint on the test text. The data's settings are by default its own."""
    if shows_help("test", command.__doc__, settings):
        return 0
    return score("test", list(settings))
