# The reference model on 5.2B tokens in three stages (web text, a longer context, and a decay on
# textbooks and mathematics), and then on conversations. --stages.chat null leaves those out.
# Made for CUDA. It has not been trained, and its mixture is not tuned.
seed_everything: 1
validate_every: 250
checkpoint_every: 250

model:
  config:  # the rest is the reference's
    vocab_size: 49152
    attn_dropout_p: 0  # no text is seen twice
    resid_dropout_p: 0
  optimizer:
    class_path: AdamW
    init_args: {lr: 6.0e-4, weight_decay: 0.1}
  schedule:  # a fixed warm-up and no decay, so that later stages can change without moving it
    class_path: WarmupStableDecay
    init_args: {warmup_steps: 500, decay_fraction: 0}
  compile: true

data:
  train: &web
    path: HuggingFaceFW/fineweb-edu
    subset: sample-10BT
    max_tokens: 5300000000  # as in lilm1-200m.yaml, so that both hold out the same text
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 256
  micro_batch_size: 8

stages:
  main: {steps: 8000}
  long:  # four times the context, and as many tokens a step
    steps: 500
    data: {seq_len: 8192, batch_size: 64, micro_batch_size: 2}
    model.config: {max_seq_len: 8192, rope_theta: 100000}
  anneal:
    steps: 1500
    data.train:
      - {<<: *web, weight: 0.5}
      - {path: HuggingFaceTB/smollm-corpus, subset: cosmopedia-v2, max_tokens: 300000000, weight: 0.35}
      - {path: HuggingFaceTB/finemath, subset: finemath-4plus, max_tokens: 150000000, weight: 0.15}
    model.schedule: {class_path: WarmupStableDecay, decay_fraction: 1}
  chat:  # The checkpoint before it is the base model, and is kept.
    steps: 1000
    data: {batch_size: 32, train: {path: HuggingFaceTB/smol-smoltalk, max_tokens: 300000000}}
    model.optimizer.lr: 2.0e-4
    model.schedule: {class_path: WarmupStableDecay, warmup_steps: 50, decay_fraction: 0.95}
