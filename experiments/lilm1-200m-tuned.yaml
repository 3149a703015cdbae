# lilm1-200m.yaml's architecture and data, with the portable recipe of docs/findings.md, on two
# thirds of its tokens. Made for CUDA. It has not been trained at this size.
# `--size 8` gives a smaller model, with the same rate and a shorter run.
seed_everything: 1
validate_every: 250
checkpoint_every: 250
size: 16
tokens_per_parameter: 13

model:
  config:
    vocab_size: 49152
    attn_dropout_p: 0  # no text is seen twice
    resid_dropout_p: 0
    init: scaled
    # These two won by far on small models, but llama.cpp and stock transformers cannot run them.
    # bigram_rows: 100000
    # match_length: 4
  optimizer:
    class_path: ScaledMuon
    # The rate carries across width. The batch and the length are far from those that we tried,
    # so momentum and decay are those of modded-nanogpt's tuned Muon, which has this batch.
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
