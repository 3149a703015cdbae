import re
import sys
from importlib.util import find_spec
from pathlib import Path

from lilm_lightning.errors import UserError
from lilm_lightning.release.arguments import load_model, model_parser
from lilm_lightning.release.export_folder import TRANSFORMERS, export


def run(arguments: list[str]) -> int:
    description = "Write a trained model as a Hugging Face folder that carries its own code."
    parser = model_parser("export", description, computes=False)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="A new or empty folder.")
    add("--mlflow", action="store_true", help="Also log it as an MLflow model of its run.")
    add("--register", metavar="NAME", help="Log it, and register it as a version of this model.")
    options = parser.parse_args(arguments)
    if options.register is not None and not re.fullmatch(r"\w[\w. -]*", options.register):
        raise UserError("--register takes a name of letters, digits, spaces and . _ - only.")

    trained, out = load_model(options), options.out.expanduser()
    export(trained, out)
    print(f"Exported step {trained.origin.step} to {out}", flush=True)
    if options.mlflow or options.register:
        from lilm_lightning.runs.logged_model import log_export

        uri = log_export(out, trained.run(), trained.origin.step, TRANSFORMERS, options.register)
        print(f"MLflow model: {uri}")
    if not find_spec("transformers"):
        print("Loading it needs transformers: pip install transformers", file=sys.stderr)
    return 0
