from lilm_lightning.config.lightning_cli import Experiment
from lilm_lightning.config.step_batch import describe_batch


def command(*settings: str, ckpt_path: str, step: int, name: str | None = None) -> None:
    """Print the batch of a step as text, with the source and the place of each row.

    If the text has moved, say where with --data.train.

    Args:
        ckpt_path: A checkpoint, a run's folder or name, runs:/ID, or `last`.
        step: Counted from 1, as in the metrics.
        name: With `last`, the newest run of this name. By default, the newest of all.
    """
    flags = [f"--ckpt_path={ckpt_path}", *([f"--name={name}"] if name else []), *settings]
    for line in describe_batch(Experiment("inspect", flags), step):
        print(line)
