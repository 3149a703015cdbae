# Does the reference's dropout help when no text is seen twice?
base: base/linux-doc.yaml
seeds: [1, 2, 3]
tune:
  model.optimizer.lr: [0.005, 0.01, 0.02]
variants:
  reference: {model.config: {attn_dropout_p: 0.1, resid_dropout_p: 0.05}}
  none: {}
