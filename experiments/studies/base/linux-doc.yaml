# What the shipped studies share: a model of 0.4M parameters on 0.8M bytes of the Linux kernel's
# documentation (`apt install linux-doc-6.1`). A run takes about 40 seconds on one core.
validate_every: 100
keep_checkpoints: 1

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
  optimizer: Muon
  schedule: Cosine

data:
  train: /usr/share/doc/linux-doc-6.1/html/_sources  # or any text, with --data.train
  val_max_bytes: 100000
  seq_len: 128
  batch_size: 16

trainer:
  max_steps: 400
