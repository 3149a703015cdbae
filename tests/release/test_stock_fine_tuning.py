"""TRL and PEFT on a folder for a stock class."""

from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from lilm_lightning.release.export.to_folder import export
from tests.release import runtimes

TEXTS = [runtimes.UNSEEN_TEXT[start : start + 40 + start // 10] for start in range(0, 200, 50)]


@torch.no_grad()
def loss_of(model):
    rows = [torch.tensor([[256, *text.encode()]]) for text in TEXTS]
    return sum(model(row, labels=row).loss.item() for row in rows) / len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("mapping", ["granite", "lfm2", "llama", "qwen3"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_few_steps_lower_the_loss(mapping, method):
    import peft
    import trl

    export(runtimes.trained_model(mapping), Path("base"), stock=True)
    before = loss_of(AutoModelForCausalLM.from_pretrained("base"))
    rate = 3e-3 if method == "lora" else 2e-4
    steps = {"max_steps": 8, "per_device_train_batch_size": 4, "learning_rate": rate}
    settings = trl.SFTConfig("logs", weight_decay=0.1, use_cpu=True, save_strategy="no", **steps)
    lora = peft.LoraConfig(target_modules="all-linear") if method == "lora" else None
    trainer = trl.SFTTrainer(
        "base", settings, train_dataset=Dataset.from_dict({"text": TEXTS}), peft_config=lora
    )
    trainer.train()
    (trainer.model.merge_and_unload() if lora else trainer.model).save_pretrained("tuned")
    tuned = AutoModelForCausalLM.from_pretrained("tuned")
    assert loss_of(tuned) < before - 0.02
    if mapping == "granite":
        mixer = tuned.model.layers[0].mamba
        assert not mixer.in_proj.weight[3 * 64 :].any()
        assert not mixer.norm.weight[64:].any()
        assert (mixer.conv1d.bias[96:128] == 2**15).all()
        assert (mixer.norm.weight[:64] - 2**14).abs().max() < 0.01
