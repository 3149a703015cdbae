# A tiny model on a little text, in seconds. It shows that an installation works.
seed_everything: 1
validate_every: 15
checkpoint_every: 15

model:
  config:
    n_layer: 2
    n_conv_layers: 1
    n_embd: 32
    n_head: 4
    kv_heads: 2
    intermediate_size: 64
    max_seq_len: 64
  optimizer:
    class_path: AdamW
    init_args: {lr: 0.01}

data:
  train: {path: python-stdlib, max_tokens: 200000}  # the source of the Python that runs this
  tokenizer: bytes
  seq_len: 64
  batch_size: 12

trainer:
  max_steps: 30
  log_every_n_steps: 1
