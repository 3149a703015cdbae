from lilm_lightning.cli.help_text import shows_help
from lilm_lightning.training.fit import fit


def command(*settings: str) -> int:
    """Train a model, or continue a run."""
    may_ask_for_help = any(word == "-h" or "help" in word for word in settings)
    if may_ask_for_help and shows_help("fit", command.__doc__, settings):
        return 0
    return fit(list(settings))
