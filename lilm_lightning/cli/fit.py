from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.arguments import checked_line


def command(*settings: str) -> int:
    """Train a model, or continue a run."""
    with heavy_imports():
        line = checked_line(settings)
        from lilm_lightning.training.fit import fit
    return fit(line)
