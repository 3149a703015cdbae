# Where should the convolutions go? Cheaper layers get more steps, so that all spend equal FLOPs.
base: base/linux-doc.yaml
seeds: [1, 2, 3, 4]
equal: flops
tune:
  model.optimizer.lr: [0.005, 0.01, 0.02]
variants:
  conv-first: {model.config.layer_types: [conv, conv, attention, attention]}
  interleaved:
    model.config.layer_types: [conv, attention]
    tune: &lower {model.optimizer.lr: [0.0025, 0.005, 0.01, 0.02]}
  all-attention: {model.config.layer_types: [attention]}
  all-conv:
    model.config.layer_types: [conv]
    tune: *lower
