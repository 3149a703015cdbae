"""The part of a model card that differs between the formats: how to run the model."""

from typing import NamedTuple

import torch
from torch import Tensor

from lilm_lightning.release.stock.blueprint import Filler
from lilm_lightning.release.trained import TrainedModel


class Usage(NamedTuple):
    library: str
    tags: list[str]
    text: str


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


def for_own_code(trained: TrainedModel, transformers: str) -> Usage:
    needs = f"It needs torch and `{transformers}`. The model's code is in this folder.\n"
    example = _pipeline(trained, ", trust_remote_code=True")
    return Usage("transformers", ["custom_code"], f"{needs}\n{example}")


def for_stock_class(
    trained: TrainedModel, transformers: str, filler: Filler, weights: dict[str, Tensor]
) -> Usage:
    parts = [f"It needs torch and `{transformers}`.\n", _pipeline(trained, ""), describe(filler)]
    if filler.blueprint.architecture == "granite":
        ballast = max(float(w.max()) for k, w in weights.items() if k.endswith("conv1d.bias"))
        if ballast > torch.finfo(torch.float16).max:
            parts.append("Load it in float32 or bfloat16. Its constants overflow float16.\n")
        parts.append(_FINE_TUNING)
    return Usage("transformers", [], "\n".join(parts))


def for_gguf(filler: Filler, dtype: str, notes: list[str]) -> Usage:
    stored = f"`model.gguf` has its matrices in {dtype.upper()}.\n"
    return Usage(
        "gguf",
        ["gguf"],
        "\n".join([stored, _GGUF, *(f"{note}\n" for note in notes), describe(filler)]),
    )


def describe(filler: Filler) -> str:
    return f"{filler}\n{_FILLER if filler.count else ''}"


def _pipeline(trained: TrainedModel, trust: str) -> str:
    prompt = '[{"role": "user", "content": "Hello!"}]' if trained.tokenizer.chat else '"The"'
    tokens = min(50, trained.model.config.max_seq_len // 2)
    return _PIPELINE.format(trust=trust, prompt=prompt, tokens=tokens)
