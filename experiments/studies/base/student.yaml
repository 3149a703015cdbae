# The student of ../distillation.yaml: 0.12M parameters, on the Linux kernel's documentation
# (`apt install linux-doc-6.1`).
validate_every: 10000
keep_checkpoints: 1
tokens_per_parameter: 20

model:
  config:
    n_layer: 3
    n_conv_layers: 1
    n_embd: 48
    n_head: 2
    kv_heads: 1
    intermediate_size: 128
    max_seq_len: 128
    attn_dropout_p: 0
    resid_dropout_p: 0
  optimizer: {class_path: Muon, init_args: {lr: 0.01}}
  schedule: {class_path: WarmupStableDecay, init_args: {decay_fraction: 0.7}}

data:
  train: /usr/share/doc/linux-doc-6.1/html/_sources  # or any text, with --data.train
  tokenizer: bpe:512
  val_max_bytes: 200000
  seq_len: 128
  batch_size: 16
