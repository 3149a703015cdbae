"""The error that the command line shows without a traceback."""


class UserError(Exception):
    """A fault in the user's settings, files or machine. The message names the cause and the fix."""


class SharedFailure(UserError):
    """A fault that every rank of a run raises at the same point, and that rank 0 reports."""
