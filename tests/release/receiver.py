"""Uses the export in argv[1] as someone without lilm_lightning would, and prints the results."""

import json
import sys

sys.modules["torchao"] = None  # A receiver has none of our extras, and this one prints warnings.

from transformers import (  # noqa: E402
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    pipeline,
)

sys.modules["lilm_lightning"] = None  # Importing it now fails.
folder = sys.argv[1]

write = pipeline("text-generation", model=folder, trust_remote_code=True, device="cpu")
answers = write(["n", "naïve ☕"], do_sample=False, batch_size=2)
answers.append(write("", do_sample=False, max_new_tokens=40))

tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
texts = ["something new", "and something else"] * 4
examples = [tokenizer(text + tokenizer.eos_token) for text in texts]
collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
settings = TrainingArguments(
    "tuned",
    max_steps=60,
    learning_rate=0.02,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    logging_steps=1,
    disable_tqdm=True,
    report_to="none",
    use_cpu=True,
)
trainer = Trainer(model, settings, collate, examples, examples, processing_class=tokenizer)
trainer.train()
trainer.save_model()
reloaded = AutoModelForCausalLM.from_pretrained("tuned", trust_remote_code=True)
write = pipeline("text-generation", model="tuned", trust_remote_code=True, device="cpu")
report = {
    "tuned_texts": [answer[0]["generated_text"] for answer in write(["s", "a"], do_sample=False)],
    "texts": [answer[0]["generated_text"] for answer in answers],
    "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
    "tuned_loss": trainer.evaluate()["eval_loss"],
    "reloaded_loss": reloaded(**collate(examples)).loss.item(),
}
print(json.dumps(report))
