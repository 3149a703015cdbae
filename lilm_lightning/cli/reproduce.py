from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.arguments import CommandLine


def command(run: str, *settings: str, trust_code: bool = False) -> int:
    """Train a run again from its record alone, and say how near it came.

    It takes a hardware file as --config FILE, and moved data by the flags of `lightning fit`.

    Args:
        run: A run's folder or name, or runs:/ID.
        settings: Those of `lightning fit`. They go over the record's.
        trust_code: Run the code that someone else's record holds or names.
    """
    line = CommandLine(settings)
    with heavy_imports():
        from lilm_lightning.studies.reproduce.reproduction import reproduce
    return reproduce(run, line, trust_code=trust_code)
