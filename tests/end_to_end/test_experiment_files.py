"""Every file in experiments/ is checked, a user's new one too, with no network, corpus or GPU.

An experiment or an overlay must parse as it is written. It must then pass `lightning plan`, and a
study `lightning sweep --check`, with a little local text in place of each corpus.
"""

import json
import os
import random
import re
import runpy
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
import yaml

from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from tests.processes import EXPERIMENTS, lightning
from tests.published_models import TEMPLATE, save_model

FILES = [
    str(path.relative_to(EXPERIMENTS.parent))
    for path in sorted(EXPERIMENTS.rglob("*"))
    if path.suffix in (".yaml", ".yml", ".py", ".sh", ".jsonl")
]
#: What a file goes over if it names no data of its own, as those in hardware/ do.
BASE_OF_OVERLAYS = "experiments/lilm1-200m.yaml"


@pytest.fixture(autouse=True)
def experiments(isolated):
    shutil.copytree(EXPERIMENTS, "experiments")
    os.environ["HF_HUB_OFFLINE"] = "1"


def is_shipped(path):
    """Whether a path lies in experiments/, where it must then exist."""
    is_inside = str(path).startswith("experiments/")
    assert not is_inside or list(Path().glob(path)), f"There is no {path}."
    return is_inside


def local_text(path):
    """A small file that stands for the corpus at `path`. Each path gets other words."""
    seed = zlib.crc32(str(path).encode())
    draw, file = random.Random(seed), Path(f"text-{seed}.jsonl")
    texts = (" ".join(str(draw.randrange(10**6)) for _ in range(40)) for _ in range(200))
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(file)


def local_source(source):
    if isinstance(source, list):
        return [local_source(each) for each in source]
    if isinstance(source, str):
        return source if is_shipped(source) else local_text(source)
    if isinstance(source, dict) and "path" in source and not is_shipped(source["path"]):
        kept = {key: source[key] for key in ("name", "weight") if key in source}
        return kept | {"path": local_text((source["path"], source.get("subset")))}
    return source


def local_teacher():
    """A model of bytes, as `offline` makes every student."""
    save_model("teacher", vocab_size=257, max_position_embeddings=8192)
    Path("teacher/tokenizer.json").write_text(ByteTokenizer().to_json())
    Path("teacher/tokenizer_config.json").unlink()
    return "./teacher"


def offline(value, key=""):
    """The settings with nothing that needs the network, or this machine's files or devices."""
    if key.endswith((".data.train", ".data.val", ".data.test")):
        return local_source(value)
    if key.endswith(".data.tokenizer") and isinstance(value, str) and not is_shipped(value):
        return "bytes"
    if key.endswith(".model.init_from"):
        return None
    if key.endswith(".teacher"):
        return local_teacher()
    if key.endswith(".trainer.devices") and value == "auto":
        return 2
    if isinstance(value, dict):
        return {name: offline(each, f"{key}.{name}") for name, each in value.items()}
    return value


def take_offline(path):
    """Rewrite a file in the test's copy of experiments/, and the bases of a study."""
    assert path.resolve().is_relative_to(Path.cwd()), f"Move {path.name} into experiments/."
    settings = yaml.safe_load(path.read_text())
    path.write_text(yaml.safe_dump(offline(settings), sort_keys=False))
    bases = settings.get("base") or []
    for base in [bases] if isinstance(bases, str) else bases:
        take_offline(path.parent / base)


def check_yaml(path):
    settings = yaml.safe_load(path.read_text())
    if "seeds" in settings or "base" in settings:
        take_offline(path)
        lightning("sweep", f"--config={path}", "--check")
        return
    has_data = "data.train" in settings or "train" in settings.get("data", {})
    files = [path] if has_data else [Path(BASE_OF_OVERLAYS), path]
    flags = [f"--config={file}" for file in files]
    base = settings.get("model", {}).get("init_from") or ""
    if re.fullmatch(r"[\w-]+/\w[\w.-]*", base) and not is_shipped(base):
        # A folder goes before the Hub's model of the same name.
        save_model(base, max_position_embeddings=8192, tokenizer={"template": TEMPLATE})
    lightning("fit", *flags, "--print_config")
    for file in files:
        take_offline(file)
    lightning("plan", *flags, "--gpu=H100")


def check(path):
    if path.suffix == ".py":
        runpy.run_path(str(path))
    elif path.suffix == ".sh":
        subprocess.run(["bash", "-n", path], check=True)
    elif path.suffix == ".jsonl":
        for line in filter(str.strip, path.read_text().split("\n")):
            json.loads(line)
    else:
        check_yaml(path)


@pytest.mark.smoke
@pytest.mark.parametrize("file", FILES)
def test_the_file_is_sound(file):
    check(Path(file))


BROKEN = {
    "key.yaml": ("data: {train: web/, batchsize: 4}\ntrainer.max_steps: 9", "batchsize"),
    "source.yaml": ("data.train: {path: web/, wieght: 2}\ntrainer.max_steps: 9", "wieght"),
    "shape.yaml": ("model.config.n_head: 7", "n_head"),
    "class.yaml": ("model.config.layer_types: [experiments.recurrence.Gone]", "Gone"),
    "path.yaml": ("data.train: experiments/gone.txt\ntrainer.max_steps: 9", "gone.txt"),
    "study.yaml": (
        "base: smoke.yaml\nseeds: [1]\nvariants: {a: {model.config.n_head: 7}}",
        "n_head",
    ),
    "import.py": ("from lilm_lightning import Gone", "Gone"),
    "script.sh": ("if true; then", "exit status 2"),
    "rows.jsonl": ('{"text": "a"}\n{"text"', "Expecting"),
}


@pytest.mark.parametrize("name", list(BROKEN))
def test_a_broken_file_fails_the_check(name):
    text, complaint = BROKEN[name]
    Path("experiments", name).write_text(text)
    with pytest.raises(Exception, match=complaint):
        check(Path("experiments", name))
