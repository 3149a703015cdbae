# The loss of nanoGPT's CPU recipe, 1.88, in as little time as it takes.
seed_everything: 1

model:
  config:
    n_layer: 2
    layer_types: [conv]  # so short a run learns spelling, for which attention is not worth its cost
    conv_gating: true
    n_embd: 96
    intermediate_size: 192
    max_seq_len: 64
    resid_dropout_p: 0
  optimizer:
    class_path: Muon
    init_args: {lr: 0.02, momentum: 0.85}
  schedule:
    class_path: WarmupStableDecay
    init_args: {warmup_steps: 5, decay_fraction: 0.7}

data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  val_fraction: 0.1  # one document, so this is its last tenth
  tokenizer: bytes
  seq_len: 64
  batch_size: 24

trainer:
  max_steps: 200
