"""Sending what MLflow lacks of a run, once and in this process."""

from dataclasses import dataclass

from filelock import Timeout

from lilm_lightning.errors import UserError
from lilm_lightning.runs.destination import Destination
from lilm_lightning.runs.file_upload import FileUpload
from lilm_lightning.runs.run_folder import RunFolder
from lilm_lightning.runs.upload import Upload

_SECONDS_FOR_ANOTHER_SENDER = 20


@dataclass
class Receipt:
    run_id: str
    #: How to open the run.
    link: str
    #: For the user: what MLflow lacks, or has under another name.
    notes: list[str]
    #: False if something is missing that another try may deliver.
    is_whole: bool


def send_run(
    folder: RunFolder, destination: Destination, *, with_checkpoints: bool = False
) -> Receipt:
    """Raises a UserError if MLflow cannot be reached."""
    with destination.explain_errors(f"record {folder.path}"):
        upload, is_whole = Upload(folder, destination), True
        tracked, is_running = upload.tracked, folder.status() == "RUNNING"
        patience = 0 if is_running else _SECONDS_FOR_ANOTHER_SENDER
        try:
            with folder.lock("upload").acquire(patience):
                upload.send_news()
            with folder.lock("file-upload").acquire(patience):
                try:
                    FileUpload(tracked).send_news(with_checkpoints=with_checkpoints)
                except UserError as error:
                    tracked.note(str(error))
                    is_whole = False
        except Timeout:
            tracked.note("The run's own process is still sending it.")
            is_whole = is_running
    return Receipt(tracked.id, tracked.link, tracked.notes, is_whole and not tracked.setback)
