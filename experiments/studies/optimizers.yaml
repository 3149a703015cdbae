# AdamW against Muon, and a cosine against warmup-stable-decay, each at its best learning rate.
base: base/linux-doc.yaml
seeds: [1, 2, 3, 4]
tune:
  model.optimizer.lr: [0.005, 0.01, 0.02]
variants:
  adamw-cosine:
    model.optimizer: AdamW
    tune: {model.optimizer.lr: [0.00125, 0.0025, 0.005, 0.01]}
  adamw-wsd:
    model.optimizer: AdamW
    model.schedule: WarmupStableDecay
    tune: {model.optimizer.lr: [0.000625, 0.00125, 0.0025, 0.005, 0.01]}
  muon-cosine: {}
  muon-wsd:
    model.schedule: WarmupStableDecay
    tune: {model.optimizer.lr: [0.00125, 0.0025, 0.005, 0.01, 0.02]}
