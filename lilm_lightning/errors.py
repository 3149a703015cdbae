"""The errors that the command line shows without a traceback."""


class UserError(Exception):
    """A fault in the user's settings, files or machine. The message names the cause and the fix."""


class SharedFailure(UserError):
    """A fault that every rank of a run raises at the same point, and that rank 0 reports."""


class Diverged(SharedFailure):
    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"Training diverged: {evidence}.\n"
            "Lower model.optimizer.lr, lengthen the warm-up, or set trainer.gradient_clip_val. "
            "The checkpoints saved so far are sound."
        )
