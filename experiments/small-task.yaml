# Fine-tunes SmolLM2-135M-Instruct on some hundreds of short examples, in a laptop's memory:
#   lightning fit --config experiments/small-task.yaml --data.train mine.jsonl
seed_everything: 1
validate_every: 50

model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
  optimizer:
    class_path: AdamW
    init_args: {lr: 0.001}

data:
  train: experiments/tool_calls/labelled.jsonl  # or your own
  chat_template: chatml  # the model's own adds a system message to every example
  seq_len: 512  # fit warns of any conversation that is longer, and says what would hold it
  batch_size: 1  # rows, and a row holds about ten short examples
  micro_batch_size: 1
  val_fraction: 0.1

trainer:
  max_epochs: 2
