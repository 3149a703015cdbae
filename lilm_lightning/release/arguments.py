"""The flags that name a trained model, which three commands share."""

import argparse
import sys

from lilm_lightning.release.trained import TrainedModel


def model_parser(command: str, description: str, *, computes: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"lightning {command}", description=description, allow_abbrev=False
    )
    parser.add_argument(
        "--ckpt_path",
        required=True,
        metavar="P",
        help="A checkpoint, a run folder (its newest checkpoint), an MLflow run id, or `last`.",
    )
    parser.add_argument(
        "--name", help="With `last`: the newest run of this name. Default: the newest of any name."
    )
    if computes:
        parser.add_argument("--device", help="Such as cpu or cuda:1. Default: CUDA if present.")
    else:
        parser.set_defaults(device="cpu")
    return parser


def load_model(options: argparse.Namespace) -> TrainedModel:
    trained = TrainedModel.load(options.ckpt_path, options.name, options.device)
    if options.ckpt_path == "last":
        print(f"Using {trained.origin.path}", file=sys.stderr)
    return trained
