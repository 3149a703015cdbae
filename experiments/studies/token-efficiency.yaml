# Does the best variant of optimizers.yaml match the best one with AdamW, on fewer tokens?
base: base/linux-doc.yaml
seeds: [1, 2, 3, 4]
tune:
  model.optimizer.lr: [0.005, 0.01, 0.02]
variants:
  adamw:
    model.optimizer: {class_path: AdamW, lr: 0.00125}  # as optimizers.yaml tuned it
    model.schedule: WarmupStableDecay
  muon-1.5x-fewer: {trainer.max_steps: 266}
  muon-2x-fewer: {trainer.max_steps: 200}
