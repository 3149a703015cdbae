# Real text with no download: the source of Python's standard library, as bytes.
# About three minutes on two cores with bfloat16, and longer without.
seed_everything: 1
validate_every: 250
checkpoint_every: 250

model:
  config:
    n_layer: 4
    n_conv_layers: 2  # two convolution layers, then two attention layers
    n_embd: 128
    n_head: 4
    kv_heads: 2
    intermediate_size: 352
    max_seq_len: 256
    attn_dropout_p: 0  # no text is seen twice, so there is nothing to overfit
    resid_dropout_p: 0
  optimizer:
    class_path: Muon
    init_args: {lr: 0.01}
  schedule:
    class_path: WarmupStableDecay
    init_args: {decay_fraction: 0.5}

data:
  train: python-stdlib  # or your own file, folder, glob, URL or Hub data set
  tokenizer: bytes
  seq_len: 256
  batch_size: 8

trainer:
  max_steps: 1500
