from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.arguments import checked_line


def command(*settings: str) -> int:
    """Score a checkpoint on the test text. The data's settings are by default its own."""
    with heavy_imports():
        line = checked_line(settings)
        from lilm_lightning.training.validate import score
    return score("test", line)
