"""The README of an export: how the model was trained, how it scored, and how to load it."""

import re
from collections import Counter
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from lilm_lightning.checkpoints.averaging import Average
from lilm_lightning.data.read.source import without_query
from lilm_lightning.escaping import markdown_text
from lilm_lightning.model import LilmConfig
from lilm_lightning.redaction import redact
from lilm_lightning.release.evaluation import AVERAGED_FROM, LABELS
from lilm_lightning.release.export.stock.blueprint import Filler
from lilm_lightning.release.trained import TrainedModel
from lilm_lightning.runs.run_folder import RunFolder

# The rest of the trainer's settings describe the machine, or can hold a user's credentials.
_TRAINER_KEYS = ("max_steps", "max_epochs", "gradient_clip_val", "precision")

_CARD = """\
---
library_name: {library}
pipeline_tag: text-generation
tags: [{tags}]
---

# {name}

A language model of {parameters:,} parameters, with {layers}. {origin} \
It {purpose}, and can repeat or imitate anything in its training data.

## Use

{usage}

A prompt and its continuation can have {limit:,} tokens together.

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

The tokenizer puts an end-of-text token before each text, as in training. To fine-tune, end each
text with `tokenizer.eos_token`, and keep the tokenizer's own `pad_token`.
"""

_FILLER = """\
Filler is zeros and constants, none of them trained, with which that architecture computes exactly
what the trained model does.
"""

_FINE_TUNING = """\
### Fine-tuning and the filler

Each convolution is a Mamba-2 mixer whose scan is switched off. Full fine-tuning and LoRA are safe:

- The scan and the spare channels get a gradient of exactly zero, so they stay off.
- The gate and the norm rest on constants far larger than any update.
- The mixer's `in_proj` starts as an identity matrix and its biases as zeros. They train like any
  other weight, so the result is a Granite model that lilm_lightning cannot read back.

Keep weight decay off `mamba.conv1d.bias` and `mamba.norm.weight`, as transformers' Trainer does.
"""

_GGUF = """\
```bash
llama-server --model model.gguf
```

Or, in this folder, with Ollama:

```bash
ollama create my-model
ollama run my-model
```
"""


class Usage(NamedTuple):
    """The part of a card that differs between the formats: how to run the model."""

    library: str
    tags: list[str]
    text: str


def usage_for_own_code(trained: TrainedModel, transformers: str) -> Usage:
    needs = f"It needs torch and `{transformers}`. The model's code is in this folder.\n"
    example = _pipeline(trained, ", trust_remote_code=True")
    return Usage("transformers", ["custom_code"], f"{needs}\n{example}")


def usage_for_stock_class(
    trained: TrainedModel, transformers: str, filler: Filler, weights: dict[str, Tensor]
) -> Usage:
    parts = [
        f"It needs torch and `{transformers}`.\n",
        _pipeline(trained, ""),
        describe_filler(filler),
    ]
    if filler.blueprint.architecture == "granite":
        ballast = max(float(w.max()) for k, w in weights.items() if k.endswith("conv1d.bias"))
        if ballast > torch.finfo(torch.float16).max:
            parts.append("Load it in float32 or bfloat16. Its constants overflow float16.\n")
        parts.append(_FINE_TUNING)
    return Usage("transformers", [], "\n".join(parts))


def usage_for_gguf(filler: Filler, dtype: str, notes: list[str]) -> Usage:
    stored = f"`model.gguf` has its matrices in {dtype.upper()}.\n"
    return Usage(
        "gguf",
        ["gguf"],
        "\n".join([stored, _GGUF, *(f"{note}\n" for note in notes), describe_filler(filler)]),
    )


def describe_filler(filler: Filler) -> str:
    return f"{filler}\n{_FILLER if filler.count else ''}"


def _pipeline(trained: TrainedModel, trust: str) -> str:
    prompt = '[{"role": "user", "content": "Hello!"}]' if trained.tokenizer.chat else '"The"'
    tokens = min(50, trained.model.config.max_seq_len // 2)
    return _PIPELINE.format(trust=trust, prompt=prompt, tokens=tokens)


def model_card(trained: TrainedModel, usage: Usage) -> str:
    config, run = trained.model.config, trained.run()
    settings = redact(trained.checkpoint.settings)  # An old checkpoint may hold secrets.
    return _CARD.format(
        name=markdown_text(str(settings.get("name", "lilm"))),
        parameters=sum(parameter.numel() for parameter in trained.model.parameters()),
        layers=_layers(config),
        origin=_origin(trained, settings),
        library=usage.library,
        tags=", ".join(["lilm", *usage.tags]),
        usage=usage.text.strip(),
        purpose="answers in conversations" if trained.tokenizer.chat else "continues text",
        limit=config.max_seq_len,
        results=_results(run, trained.average),
        settings=_fenced(_public_settings(settings, run)),
    )


def _layers(config: LilmConfig) -> str:
    counts = Counter(config.layer_kinds)
    parts = [f"{counts.pop('conv', 0)} convolution", f"{counts.pop('attention', 0)} attention"]
    parts += [f"{count} {_class_name(kind)}" for kind, count in counts.items()]
    *others, last = (part for part in parts if not part.startswith("0 "))
    layers = f"{', '.join(others)} and {last} layers" if others else f"{last} layers"
    if config.has_user_feed_forward:
        layers += f", each with {_class_name(config.feed_forward_kind)} as its feed-forward network"
    return layers


def _origin(trained: TrainedModel, settings: dict[str, Any]) -> str:
    checkpoint, tool = trained.checkpoint, f"lilm_lightning {version('lilm-lightning')}"
    terms = "That model's licence applies."
    if checkpoint.kind == "imported":
        name = markdown_text(settings["name"])
        return f"It is {name}, converted by {tool} and not trained any further. {terms}"
    staged = " in stages, the latest" if settings.get("stages") else ""
    sentences = [
        f"It was trained on {_objectives(settings)} with {tool}, for {checkpoint.step:,} steps "
        f"({checkpoint.tokens_seen:,} tokens){staged} on sequences of {trained.seq_len:,} tokens."
    ]
    if checkpoint.facts.imported_model_type:
        sentences.append(f"It started from the weights of another model. {terms}")
    if trained.average.suffix:
        sentences.append(f"Its weights are {trained.average}.")
    return " ".join(sentences)


def _objectives(settings: dict[str, Any]) -> str:
    """Name the objectives of the run and its stages, without importing any."""
    given = [settings.get("model", {}).get("objective") or {"class_path": "NextToken"}]
    given += [stage.get("model.objective") for stage in (settings.get("stages") or {}).values()]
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
        task, _, metric = key.rpartition("/")
        is_result = key == "train/loss" or key.startswith(("val/", "eval/"))
        # A step has the results of its checkpoint, and of each average that ends there.
        is_ours = scores.get(f"{task}/{AVERAGED_FROM}") == averaged_from and average.suffix in task
        if is_result and is_ours and metric not in LABELS and not metric.endswith("_stderr"):
            shown = f"{value:,.0f}" if metric.endswith("tokens") else f"{value:.4f}"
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
