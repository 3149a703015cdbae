# lilm1-200m.yaml's architecture and data, with the recipe of docs/findings.md: Muon, a cosine and
# no dropout, on 1.5 times fewer tokens. Made for CUDA. It has not been trained at this size.
seed_everything: 1
validate_every: 250
checkpoint_every: 250

model:
  config:  # the rest is the reference's
    vocab_size: 49152
    attn_dropout_p: 0  # no text is seen twice
    resid_dropout_p: 0
  optimizer:
    class_path: Muon
    # Four times lilm1-200m.yaml's rate, as Muon's best was four times AdamW's in the small study.
    init_args: {lr: 2.4e-3, weight_decay: 0.1}
  schedule:
    class_path: Cosine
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

trainer:
  max_steps: 6667
