"""An export for llama.cpp and Ollama. Writing it needs neither."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from lilm_lightning.checkpoints.own_export import GGUF
from lilm_lightning.checkpoints.stock.architecture import cuda_warning
from lilm_lightning.checkpoints.stock.blueprint import Blueprint
from lilm_lightning.checkpoints.stock.gguf_layout import layout_of
from lilm_lightning.checkpoints.stock.gguf_vocabulary import normalizer_warning, vocabulary
from lilm_lightning.checkpoints.stock.way_back import OWN_CONFIG, own_config, weights_from
from lilm_lightning.data.tokens.chat_export import gguf_template
from lilm_lightning.data.tokens.gguf_record import RECORD_KEY, pack_record
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.redaction import redact
from lilm_lightning.release.export.destination import staged_export, staged_files
from lilm_lightning.release.export.model_card import model_card
from lilm_lightning.release.export.quantisation_cost import Cost
from lilm_lightning.release.export.self_check import check_llama_cpp
from lilm_lightning.release.export.stock.gguf_file import QUANTISED, Dtype, GgufFile
from lilm_lightning.release.export.stock.modelfile import modelfile, required_version
from lilm_lightning.release.export.to_folder import export_facts
from lilm_lightning.release.trained import TrainedModel

_OLLAMA = "Or with Ollama, in this folder: `ollama create my-model && ollama run my-model`."


def names_a_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf" and not out.is_dir()


def export_gguf(
    trained: TrainedModel,
    out: Path,
    dtype: Dtype = "f32",
    *,
    check: bool = False,
    measure: Callable[[LilmModel], Cost] | None = None,
) -> list[str]:
    """Write a GGUF file, and give lines that say what was written and checked.

    Args:
        trained: The model.
        out: NAME.gguf, which gets NAME.Modelfile beside it, or a folder, which gets a card too.
        dtype: The type in which the matrices are stored.
        check: Compare it with the model, if llama.cpp is installed, before it is put in place.
        measure: Given the model with quantised weights, says what they cost.
    """
    is_file, tokenizer = names_a_gguf(out), trained.tokenizer
    name, modelfile_name = (out.name, f"{out.stem}.Modelfile") if is_file else (GGUF, "Modelfile")
    blueprint = Blueprint.of(trained.model, "gguf", tokenizer.vocab_size)
    tokens = vocabulary(tokenizer)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    if tokenizer.chat:
        metadata["tokenizer.chat_template"] = gguf_template(tokenizer.chat)
    layout = layout_of(blueprint)
    file = GgufFile(layout, dtype)
    description = blueprint.describe(file.parameters)
    metadata[f"{layout.name}.context_length"] = trained.context_length
    # Not general.name, by which llama.cpp changes how text is split, as for any with "phi3" in it.
    metadata["general.basename"] = redact(str(trained.checkpoint.settings.get("name", "lilm")))
    metadata["general.description"] = description
    metadata[RECORD_KEY] = _record(trained)
    rounded, cost = trained, None
    if dtype in QUANTISED and (check or measure):
        rounded = replace(trained, model=_model_in(file, trained))
        cost = measure(rounded.model) if measure else None
    metadata |= cost.metadata() if cost else {}

    texts, notes = {}, []
    if ollama := required_version(blueprint.architecture, tokens):
        notes.append(f"Ollama must be {ollama} or newer. Older ones split its text differently.")
    if text := modelfile(name, tokenizer, trained.context_length, ollama):
        texts[modelfile_name] = text
    else:
        notes = ["There is no Modelfile, as the chat template has no plain form for Ollama."]
    lines = [description, *notes]
    if warning := cuda_warning(blueprint.config):
        lines.append(f"Run it with `--device none`: {warning}.")
    if warning := normalizer_warning(tokenizer):
        lines.append(f"For the same tokens as in training, {warning}.")
    if not is_file:
        usage = [_OLLAMA] if texts else []
        usage.append(f"`{GGUF}` was written with `--dtype {dtype}`.")
        usage += [cost.markdown()] if cost else []
        texts["README.md"] = model_card(trained, "gguf", [*usage, *lines])
    lines += cost.lines() if cost else []
    with staged_files(out.parent) if is_file else staged_export(out, GGUF) as folder:
        for text_name, text in texts.items():
            (folder / text_name).write_bytes(text.encode())
        file.write(folder / name, metadata)
        if check:
            lines.append(check_llama_cpp(rounded, folder / name, dtype))
    return lines


def _record(trained: TrainedModel) -> str:
    """Give what lilm needs to read the file back. As in a folder, none of it is a path or text."""
    tokenizer, history = trained.tokenizer, trained.checkpoint.history_for_export()
    config = {OWN_CONFIG: own_config(trained.model.config, tokenizer.vocab_size)}
    # As a loaded tokenizer has it: the template is on offer, and not yet in use.
    template = {"chat": None, "own_template": tokenizer.chat and tokenizer.chat.state()}
    record = {
        "config": config | {"vocab_size": tokenizer.vocab_size} | export_facts(trained),
        "tokenizer": tokenizer.state() | template,
        "history": history and json.loads(history),
    }
    return pack_record(record)


def _model_in(file: GgufFile, trained: TrainedModel) -> LilmModel:
    """Give the model that `--ckpt_path` will find in the file."""
    tokens = trained.tokenizer.vocab_size
    config = LilmConfig(**own_config(trained.model.config, tokens))
    with torch.device("meta"):
        model = LilmModel(config)
    model.load_state_dict(weights_from(file.as_stored(), config, "gguf", tokens), assign=True)
    return model.to(trained.model.head.weight.device).eval()
