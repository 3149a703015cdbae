"""An export for llama.cpp and Ollama. Writing it needs neither."""

from pathlib import Path

from lilm_lightning.redaction import redact
from lilm_lightning.release.export.destination import GGUF, staged_export, staged_files
from lilm_lightning.release.export.model_card import model_card
from lilm_lightning.release.export.self_check import check_llama_cpp
from lilm_lightning.release.export.stock.blueprint import Blueprint
from lilm_lightning.release.export.stock.gguf_file import Dtype, GgufFile
from lilm_lightning.release.export.stock.gguf_layout import layout_of
from lilm_lightning.release.export.stock.gguf_vocabulary import vocabulary
from lilm_lightning.release.export.stock.modelfile import modelfile, required_version
from lilm_lightning.release.trained import TrainedModel


def names_a_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf" and not out.is_dir()


def export_gguf(
    trained: TrainedModel, out: Path, dtype: Dtype = "f32", *, check: bool = False
) -> list[str]:
    """Write a GGUF file, and give lines that say what was written and checked.

    Args:
        trained: The model.
        out: NAME.gguf, which gets NAME.Modelfile beside it, or a folder, which gets a card too.
        dtype: The type in which the matrices are stored.
        check: Compare it with the model, if llama.cpp is installed, before it is put in place.
    """
    is_file, tokenizer = names_a_gguf(out), trained.tokenizer
    name, modelfile_name = (out.name, f"{out.stem}.Modelfile") if is_file else (GGUF, "Modelfile")
    blueprint = Blueprint.of(trained.model, "gguf", tokenizer.vocab_size)
    tokens = vocabulary(tokenizer)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    if tokenizer.chat:
        metadata["tokenizer.chat_template"] = tokenizer.chat.portable
    file = GgufFile(layout_of(blueprint), dtype)
    description = blueprint.describe(file.parameters)
    metadata["general.name"] = redact(str(trained.checkpoint.settings.get("name", "lilm")))
    metadata["general.description"] = description

    texts, notes = {}, []
    if ollama := required_version(blueprint.architecture, tokens):
        notes.append(f"Ollama must be {ollama} or newer. Older ones split its text differently.")
    if text := modelfile(name, tokenizer, blueprint.config.max_seq_len, ollama):
        texts[modelfile_name] = text
    else:
        notes = ["There is no Modelfile, as the chat template has no plain form for Ollama."]
    lines = [description, *notes]
    if not is_file:
        stored = f"`{GGUF}` has its matrices in {dtype.upper()}."
        texts["README.md"] = model_card(trained, "gguf", [stored, *lines])
    with staged_files(out.parent) if is_file else staged_export(out, GGUF) as folder:
        for text_name, text in texts.items():
            (folder / text_name).write_bytes(text.encode())
        file.write(folder / name, metadata)
        if check:
            lines.append(check_llama_cpp(trained, folder / name, dtype))
    return lines
