"""Single files of a model on the Hub. They are asked for by name, as a mirror may list none."""

from pathlib import Path


def download_if_there(repo: str, name: str, revision: str | None) -> Path | None:
    """Into the Hub client's cache, in a folder that is named after the commit."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the header by which the client tells it from an outage.
        if http_status(error) == 404:
            return None
        raise


def http_status(error: BaseException | None) -> int | None:
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
        error = error.__cause__
    return None
