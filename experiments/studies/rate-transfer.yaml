# Does the best rate stay where it is as the model widens? See docs/findings.md.
base: ../race.yaml
settings:
  size: 2
  model: {compile: false, config: {head_width: 32, bigram_rows: 0, match_length: 0}}
  data: {tokenizer: "bpe:1024", seq_len: 128, batch_size: 8, val_max_bytes: 150000}
  trainer.max_steps: 300
seeds: [1, 2, 3]
ladder:
  width 64: {model.config.n_embd: 64}
  width 128: {model.config.n_embd: 128}
  width 256: {model.config.n_embd: 256}
variants:
  reference:
    model.config.init: fixed
    model.optimizer: AdamW
    tune: {model.optimizer.lr: [0.001, 0.002, 0.004, 0.008, 0.016]}
  scaled:
    model.optimizer.embedding_ratio: 15  # the default, which race.yaml lowers
    tune: {model.optimizer.lr: [0.01, 0.02, 0.04, 0.08, 0.16]}
