# A recipe in three stages, on the source of Python's standard library. A few minutes on two cores.
seed_everything: 1
validate_every: 100
checkpoint_every: 100

model:
  config:
    n_layer: 4
    n_conv_layers: 2
    n_embd: 96
    n_head: 3
    kv_heads: 1
    intermediate_size: 256
    max_seq_len: 128
    attn_dropout_p: 0
    resid_dropout_p: 0
  optimizer:
    class_path: Muon
    init_args: {lr: 0.005}
  schedule:  # a fixed warm-up and no decay, so that later stages can change without moving it
    class_path: WarmupStableDecay
    init_args: {warmup_steps: 20, decay_fraction: 0}

data:
  train: {path: python-stdlib, name: start, max_tokens: 2000000}
  tokenizer: bytes
  seq_len: 128
  batch_size: 16

stages:
  main: {steps: 300}
  long:  # four times the context, and as many tokens a step
    steps: 60
    data: {seq_len: 512, batch_size: 4}
    model.config: {max_seq_len: 512, rope_theta: 50000}
  anneal:  # mostly new text, while the rate falls to 0
    steps: 90
    data.train:
      - {path: python-stdlib, name: all, weight: 3}
      - {path: python-stdlib, name: start, max_tokens: 2000000, weight: 1}
    model.schedule: {class_path: WarmupStableDecay, decay_fraction: 1}
