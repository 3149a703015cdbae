# lilm1-200m-tuned.yaml with a teacher, on half of its tokens. SmolLM2 has our vocabulary. Made for
# CUDA. It has not been trained at this size. `lightning plan` gives the teacher's FLOPs.
seed_everything: 1
validate_every: 250
checkpoint_every: 250
size: 16
tokens_per_parameter: 6.5

model:
  objective:
    class_path: Distill
    # It was trained on FineWeb-Edu, so it may have read our held-out text. Confirm on other text.
    init_args: {teacher: HuggingFaceTB/SmolLM2-360M}
  config:
    vocab_size: 49152
    attn_dropout_p: 0
    resid_dropout_p: 0
    init: scaled
  optimizer:
    class_path: ScaledMuon
    init_args: {lr: 0.025, momentum: 0.95, weight_decay: 0.05}
  schedule:
    class_path: WarmupStableDecay
    init_args: {decay_fraction: 0.7}
  compile: true

data:
  train:
    path: HuggingFaceFW/fineweb-edu
    subset: sample-10BT
    max_tokens: 5300000000  # as in lilm1-200m.yaml, so that both hold out the same text
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 256
  micro_batch_size: 8
