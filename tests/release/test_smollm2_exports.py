"""A real model, brought in and exported again."""

from pathlib import Path

import pytest
import torch

from lilm_lightning.data.read.remote import UnreachableError
from lilm_lightning.release import TrainedModel
from lilm_lightning.release.export.stock import llama_cpp
from lilm_lightning.release.export.to_folder import export
from lilm_lightning.release.export.to_gguf import export_gguf
from tests.published_models import their_model
from tests.release import runtimes

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The capital of Japan is 東京, and twelve times 12 is 144."


@pytest.fixture(scope="module")
def trained():
    try:
        return TrainedModel.load(NAME, device="cpu")
    except UnreachableError:
        pytest.skip("The Hub is out of reach.")


@torch.no_grad()
def logits(name, ids):
    return their_model(name)(torch.tensor([ids])).logits[0]


@pytest.mark.slow
def test_the_folder_gives_the_original_logits(trained):
    export(trained, Path("out"), "bf16", stock=True)  # It was published in bf16.
    ids = trained.tokenizer.encode(TEXT)
    assert logits("out", ids).equal(logits(NAME, ids))
    assert "It is SmolLM2-135M, converted" in Path("out/README.md").read_text()


@pytest.mark.slow
def test_the_gguf_gives_the_original_logits(trained):
    runtimes.require("llama-results")
    file = Path("smol.gguf")
    export_gguf(trained, file)
    text = TEXT + "1" * (-(1 + len(trained.tokenizer.encode(TEXT))) % 4)  # A digit is a token.
    ids, theirs = llama_cpp.logits(file, text, 256)
    file.unlink()
    assert ids[1:] == trained.tokenizer.encode(text)
    # Its logits reach 30, and transformers' own float32 is 1e-4 away from its float64.
    torch.testing.assert_close(theirs, logits(NAME, ids), rtol=0, atol=2e-4)
