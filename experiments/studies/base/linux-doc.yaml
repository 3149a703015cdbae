# What the shipped studies share: a model of 0.2M parameters on 0.5M bytes of the Linux kernel's
# documentation (`apt install linux-doc-6.1`). A run takes about half a minute on one core.
validate_every: 80
keep_checkpoints: 1

model:
  config:
    n_layer: 4
    n_conv_layers: 2
    n_embd: 64
    n_head: 4
    kv_heads: 2
    intermediate_size: 176
    max_seq_len: 128
    attn_dropout_p: 0
    resid_dropout_p: 0
  optimizer: Muon
  schedule: Cosine

data:
  train: /usr/share/doc/linux-doc-6.1/html/_sources  # or any text, with --data.train
  val_max_bytes: 100000
  seq_len: 128
  batch_size: 12

trainer:
  max_steps: 320
