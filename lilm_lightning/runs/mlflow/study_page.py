"""The description on a study's page: its verdict, its plot and links to its runs."""

import re

from mlflow import MlflowClient
from mlflow.entities import Run

from lilm_lightning.runs.mlflow.tags import TAG_LENGTH, set_tags
from lilm_lightning.runs.run_folder import RunFolder

_TAG = "mlflow.note.content"
_END = "<!-- lightning sweep rewrites what is above this line. -->"
_CUT = "\n\nThe rest is in verdict.md, under Artifacts."


def describe_study(
    client: MlflowClient, run: Run, folder: RunFolder, list_page: str | None
) -> None:
    """Write the description. What someone has added below it stays."""
    verdict, below = folder.artifacts / "verdict.md", []
    text = "The verdict comes when the study has ended."
    if verdict.is_file():
        text = _for_mlflow(verdict.read_text(encoding="utf-8").strip())
    if list_page:
        curves = f"{list_page}&compareRunsMode=CHART"
        below.append(f"[The list of runs](#/{list_page}) · [Their curves](#/{curves})")
    if (folder.artifacts / "plot.png").is_file():
        below.append(f"![The plot](get-artifact?path=plot.png&run_uuid={run.info.run_id})")
    added = run.data.tags.get(_TAG, "").rpartition(_END)[2].strip()
    rest = "\n\n".join(["", *below, _END, added]).rstrip()
    if len(text + rest) > TAG_LENGTH:
        text = text[: max(TAG_LENGTH - len(_CUT + rest), 0)].rpartition("\n")[0] + _CUT
    set_tags(client, run, {_TAG: text + rest})


def _for_mlflow(markdown: str) -> str:
    """Adapt Markdown to MLflow's reader of it."""
    # It does not know the escape `\<`, and would obey the tag in a name. It knows every entity.
    text = re.sub(r"\\([!-/:-@\[-`{-~])", lambda escape: f"&#{ord(escape[1])};", markdown)
    # Its tables leave no room between the columns.
    return re.sub(r"(?m)^\|(?![ :|-]*$).*", lambda row: row[0].replace(" |", "&emsp; |"), text)
