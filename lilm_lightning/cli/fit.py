from lilm_lightning.cli.help_text import shows_help
from lilm_lightning.training.fit import fit


def command(*settings: str) -> int:
    """Train a model, or continue a run."""
    if shows_help("fit", command.__doc__, settings):
        return 0
    return fit(list(settings))
