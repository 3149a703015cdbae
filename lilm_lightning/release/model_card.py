"""The README of an export: how the model was trained, how it scored, and how to load it."""

import re
from importlib.metadata import version
from typing import Any

import yaml

from lilm_lightning.data.read.source import without_credentials
from lilm_lightning.release.trained import TrainedModel
from lilm_lightning.runs.run_folder import RunFolder

# The rest of the trainer's settings describe the machine, or can hold a user's credentials.
_TRAINER_KEYS = ("max_steps", "max_epochs", "gradient_clip_val", "precision")

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [lilm, custom_code]
---

# {name}

A language model of {parameters:,} parameters, with {convolutions} convolution and {attentions} \
attention layers. It was trained on next-token prediction with lilm_lightning {version}, for \
{step:,} steps ({tokens:,} tokens) on sequences of {seq_len:,} tokens. It continues text, and can \
repeat or imitate anything in its training data.

## Use

It needs torch and `{transformers}`. The model's code is in this folder.

```python
from transformers import pipeline

write = pipeline("text-generation", model="PATH_OF_THIS_FOLDER", trust_remote_code=True)
print(write("The", max_new_tokens={example_tokens})[0]["generated_text"])
```

The tokenizer puts an end-of-text token before each text, as in training. The spelling of a special
token inside a text stays text. A prompt and its continuation can have {limit:,} tokens together.

## Results

{results}

## Settings

Paths, URLs and Hub names are cut to their last part.

{settings}
"""


def model_card(trained: TrainedModel, transformers: str) -> str:
    config, origin, run = trained.model.config, trained.origin, trained.run()
    return _CARD.format(
        name=_as_text(trained.settings.get("name", "lilm")),
        parameters=sum(parameter.numel() for parameter in trained.model.parameters()),
        convolutions=config.n_conv_layers,
        attentions=config.n_attn_layers,
        version=version("lilm-lightning"),
        step=origin.step,
        tokens=origin.tokens_seen,
        seq_len=trained.seq_len,
        transformers=transformers,
        example_tokens=min(50, config.max_seq_len // 2),
        limit=config.max_seq_len,
        results=_results(run, origin.step),
        settings=_fenced(_public_settings(trained, run)),
    )


def _results(run: RunFolder | None, step: int) -> str:
    metrics = run.metrics.rows() if run else ()
    scores = {k: v for row in metrics if row.step == step for k, v in row.metrics.items()}
    lines = []
    for key, value in scores.items():
        is_result = key == "train/loss" or key.startswith(("val/", "eval/"))
        if is_result and not key.endswith(("_stderr", "/fingerprint")):
            shown = f"{value:,.0f}" if key.endswith("/tokens") else f"{value:.4f}"
            error = f"{scores[f'{key}_stderr']:.4f}" if f"{key}_stderr" in scores else ""
            lines.append(f"| {_as_text(key)} | {shown} | {error} |")
    if not lines:
        return "None were on record for this step when the model was exported."
    head = ["| metric | value | standard error |", "| --- | --- | --- |"]
    return "\n".join([f"At step {step:,}. Loss is in nats per token.", "", *head, *lines])


def _public_settings(trained: TrainedModel, run: RunFolder | None) -> dict[str, Any]:
    given = trained.settings
    public = {k: v for k, v in given.items() if k in ("seed_everything", "model", "data")}
    # The run has the precision that was used, where the checkpoint has the one asked for.
    trainer = (run.settings() if run else given).get("trainer", {})
    public["trainer"] = {key: trainer.get(key) for key in _TRAINER_KEYS}
    if run and (parent := run.settings().get("ckpt_path")):
        public["continues_another_run_from"] = parent
    shown: dict[str, Any] = _without_paths(public)
    return shown


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key == "separator" else _without_paths(item)
            for key, item in value.items()
            if item is not None and item != {}
        }
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    if isinstance(value, str):
        # A relative path looks just like a Hub name, so both are cut.
        return re.split(r"[/\\]", without_credentials(value).rstrip("/\\"))[-1]
    return value


def _fenced(settings: dict[str, Any]) -> str:
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def _as_text(text: str) -> str:
    """Escape what Markdown or HTML would act on. An underscore inside a word is inert."""
    special = r"[\\`*{}\[\]()<>#!|&~$:@]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))
