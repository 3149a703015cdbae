from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.config.arguments import checked_line


def command(*settings: str, step: int) -> None:
    """Print the batch of a step as text, with the source and the place of each row.

    Give the settings of `lightning fit`, or a run with --ckpt_path. If that run's text has moved,
    say where with --data.train.

    Args:
        step: Counted from 1, as in the metrics.
    """
    with heavy_imports():
        line = checked_line(settings)
        from lilm_lightning.training.batch_text import describe_batch
        from lilm_lightning.training.build import read_request
    for text in describe_batch(read_request("inspect", line), step):
        print(text)
