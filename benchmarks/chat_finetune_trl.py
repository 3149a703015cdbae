"""TRL's side of chat_finetune.py. It runs in TRL's environment, which need not have lilm."""

import json
import sys
import time
from pathlib import Path

from datasets import Dataset
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer, __version__


class TimedTrainer(SFTTrainer):
    def training_step(self, model, inputs, *args, **kwargs):
        scored = int((inputs["labels"][:, 1:] != -100).sum())
        self.steps.append((time.perf_counter(), scored, inputs["input_ids"].numel()))
        return super().training_step(model, inputs, *args, **kwargs)


def main() -> None:
    job = json.loads(sys.argv[1])
    out = Path(job["config"]["output_dir"])
    lines = Path(job["train"]).read_text(encoding="utf-8").splitlines()
    trainer = TimedTrainer(
        job["model"],
        SFTConfig(**job["config"]),
        train_dataset=Dataset.from_list(list(map(json.loads, lines))),
        # AutoTokenizer would split digits otherwise than the model's tokenizer.json does.
        processing_class=PreTrainedTokenizerFast.from_pretrained(job["model"]),
    )
    trainer.steps = []
    trainer.train()
    trainer.model.save_pretrained(out)
    (out / "steps.json").write_text(json.dumps(trainer.steps))
    print(f"TRL {__version__}, weights in {trainer.model.dtype}", file=sys.stderr)


if __name__ == "__main__":
    main()
