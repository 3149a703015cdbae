# Does Muon's gain over AdamW last as the model grows? The largest rung takes the rates that were
# best one rung below.
base: ../quickstart.yaml
settings:
  tokens_per_parameter: 2
  data: {seq_len: 64, batch_size: 8, val_max_bytes: 30000}
  size: 2
seeds: [1, 2, 3]
ladder:
  width 16: {model.config.n_embd: 16}
  width 32: {model.config.n_embd: 32}
  width 64: {model.config.n_embd: 64, tune: false}
tune:
  model.optimizer.lr: [0.005, 0.01, 0.02, 0.04]
variants:
  adamw: {model.optimizer: AdamW}
  muon: {model.optimizer: Muon}
