"""The README of an export: how the model was trained, how it scored, and how to load it."""

import re
from collections import Counter
from importlib.metadata import version
from itertools import accumulate
from typing import Any

import yaml

from lilm_lightning.checkpoints.averaging import Average
from lilm_lightning.config.metrics import kind_of
from lilm_lightning.data.read.source import without_query
from lilm_lightning.escaping import markdown_text
from lilm_lightning.model import LilmConfig
from lilm_lightning.redaction import redact
from lilm_lightning.release.evaluation import AVERAGED_FROM
from lilm_lightning.release.trained import TrainedModel
from lilm_lightning.runs.run_folder import RunFolder

# The rest of the trainer's settings describe the machine, or can hold a user's credentials.
_TRAINER_KEYS = ("max_steps", "max_epochs", "gradient_clip_val", "precision")

_CARD = """\
---
library_name: {library}
pipeline_tag: text-generation
tags: [lilm]
---

# {name}

A language model of {parameters:,} parameters, with {layers}. {origin} \
It {purpose}, and can repeat or imitate anything in its training data.

## Use

{usage}
{notes}

It was trained for a context of {limit:,} tokens, which a prompt and its continuation share.

## Results

{results}

## Settings

Paths, URLs and Hub names are cut to their last part.

{settings}
"""

_PIPELINE = """\
```python
from transformers import pipeline

write = pipeline("text-generation", model="PATH_OF_THIS_FOLDER"{trust})
print(write({prompt}, max_new_tokens={tokens})[0]["generated_text"])
```

The tokenizer puts its `bos_token` before each text, as in training. To fine-tune, end each
text with `tokenizer.eos_token`, and keep the tokenizer's own `pad_token`.
"""

_GGUF = """\
```bash
llama-server --model model.gguf
```
"""


def model_card(trained: TrainedModel, format: str, notes: list[str]) -> str:
    """Write the card of an export in this `--format`. Each of `notes` is a paragraph on its use."""
    config, run = trained.model.config, trained.run()
    settings = redact(trained.checkpoint.settings)  # An old checkpoint may hold secrets.
    return _CARD.format(
        name=markdown_text(str(settings.get("name", "lilm"))),
        parameters=sum(parameter.numel() for parameter in trained.model.parameters()),
        layers=_layers(config),
        origin=_origin(trained, settings),
        library="gguf" if format == "gguf" else "transformers",
        usage=_usage(trained, format),
        notes="\n\n".join(notes),
        purpose="answers in conversations" if trained.tokenizer.chat else "continues text",
        limit=trained.context_length,
        results=_results(run, trained.average),
        settings=_fenced(_public_settings(settings, run)),
    )


def _usage(trained: TrainedModel, format: str) -> str:
    if format == "gguf":
        return _GGUF
    return _PIPELINE.format(
        trust=", trust_remote_code=True" if format == "lilm" else "",
        prompt='[{"role": "user", "content": "Hello!"}]' if trained.tokenizer.chat else '"The"',
        tokens=min(50, trained.context_length // 2),
    )


def _layers(config: LilmConfig) -> str:
    counts = Counter(config.layer_kinds)
    layers = " and ".join(f"{n} {_class_name(kind)}" for kind, n in counts.items()) + " layers"
    if config.has_user_feed_forward:
        layers += f", each with {_class_name(config.feed_forward_kind)} as its feed-forward network"
    return layers


def _origin(trained: TrainedModel, settings: dict[str, Any]) -> str:
    checkpoint, tool = trained.checkpoint, f"lilm_lightning {version('lilm-lightning')}"
    terms = "That model's licence applies."
    if checkpoint.kind != "run":
        name = markdown_text(settings["name"])
        return f"It is {name}, converted by {tool} and not trained any further. {terms}"
    stages = _begun_stages(settings, checkpoint.step)
    staged = " in stages, the latest" if len(stages) > 1 else ""
    sentences = [
        f"It was trained on {_objectives(settings, stages)} with {tool}, "
        f"for {checkpoint.step:,} steps ({checkpoint.tokens_seen:,} tokens){staged} "
        f"on sequences of {trained.seq_len:,} tokens."
    ]
    if checkpoint.facts.imported_model_type:
        sentences.append(f"It started from the weights of another model. {terms}")
    elif settings.get("model", {}).get("init_from"):
        sentences.append("It started from earlier weights, whose training is not counted here.")
    if trained.average.suffix:
        sentences.append(f"Its weights are {trained.average}.")
    return " ".join(sentences)


def _begun_stages(settings: dict[str, Any], step: int) -> list[dict[str, Any]]:
    stages = list((settings.get("stages") or {}).values())
    starts = accumulate((stage.get("steps") or 0 for stage in stages), initial=0)
    return [stage for stage, start in zip(stages, starts, strict=False) if start < step]


def _objectives(settings: dict[str, Any], stages: list[dict[str, Any]]) -> str:
    """Name the objectives of the run and these stages, without importing any."""
    given = [stage.get("model.objective") for stage in stages]
    if not (given and given[0]):
        given.insert(0, settings.get("model", {}).get("objective") or {"class_path": "NextToken"})
    names = dict.fromkeys(_class_name(entry["class_path"]) for entry in given if entry)
    return " and ".join(
        "next-token prediction" if name == "NextToken" else f"the objective {name}"
        for name in names
    )


def _class_name(class_path: str) -> str:
    return markdown_text(class_path.rpartition(".")[2])


def _results(run: RunFolder | None, average: Average) -> str:
    rows = run.metrics.rows() if run else ()
    step, averaged_from = average.steps[-1], average.steps[0] if average.suffix else None
    scores = {key: value for row in rows if row.step == step for key, value in row.metrics.items()}
    lines = []
    for key, value in scores.items():
        task, kind = key.rpartition("/")[0], kind_of(key)
        is_result = key == "train/loss" or kind not in (None, "label")
        # A step has the results of its checkpoint, and of each average that ends there.
        is_ours = scores.get(f"{task}/{AVERAGED_FROM}") == averaged_from and average.suffix in task
        if is_result and is_ours:
            shown = f"{value:,.0f}" if kind == "count" else f"{value:.4f}"
            error = f"{scores[f'{key}_stderr']:.4f}" if f"{key}_stderr" in scores else ""
            lines.append(f"| {markdown_text(key)} | {shown} | {error} |")
    if not lines:
        return f"None were on record for {average} when the model was exported."
    head = ["| metric | value | standard error |", "| --- | --- | --- |"]
    return "\n".join([f"Of {average}. Loss is in nats per token.", "", *head, *lines])


def _public_settings(given: dict[str, Any], run: RunFolder | None) -> dict[str, Any]:
    public = {key: given.get(key) for key in ("seed_everything", "model", "data", "stages")}
    # The run has the precision that was used, where the checkpoint has the one asked for.
    trainer = (run.settings() if run else given).get("trainer", {})
    public["trainer"] = {key: trainer.get(key) for key in _TRAINER_KEYS}
    if run and (parent := run.settings().get("ckpt_path")):
        public["continues_another_run_from"] = parent
    shown: dict[str, Any] = _without_paths(redact(public))
    return shown


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _without_paths(key): item if str(key).endswith("separator") else _without_paths(item)
            for key, item in value.items()
            if item is not None and item != {}
        }
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    if isinstance(value, str):
        # A relative path looks just like a Hub name, so both are cut.
        return re.split(r"[/\\]", without_query(value).rstrip("/\\"))[-1]
    return value


def _fenced(settings: dict[str, Any]) -> str:
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
