# nanoGPT's CPU recipe on its own terms: as many parameters and tokens, and the same held-out text.
seed_everything: 1
validate_every: 1000

model:
  config:
    n_layer: 6
    layer_types: [conv, attention]
    conv_gating: true
    qk_norm: true
    n_embd: 112
    n_head: 4
    kv_heads: 2
    intermediate_size: 240
    max_seq_len: 64
    attn_dropout_p: 0
    resid_dropout_p: 0
  optimizer:
    class_path: Muon
    init_args: {lr: 0.004, momentum: 0.88}
  schedule:
    class_path: WarmupStableDecay
    init_args: {warmup_steps: 20, decay_fraction: 1.0}

data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  val_fraction: 0.1  # one document, so this is its last tenth
  tokenizer: bytes
  seq_len: 64
  batch_size: 12

trainer:
  max_steps: 2000
