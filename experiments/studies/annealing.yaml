# How much code should a model of prose read while its rate decays? The variants differ only in the
# last tenth of the run, so each seed trains the rest once: five mixtures for the cost of 1.4 runs.
base: base/linux-doc.yaml
settings:
  model.config: {n_layer: 2, n_conv_layers: 1}
  model.optimizer.lr: 0.0025  # as optimizers.yaml tuned it for this schedule, on four layers
  model.schedule: {class_path: WarmupStableDecay, decay_fraction: 0.1}
  validate_every: 180
  data.batch_size: 8
  data.val_max_bytes: 60000
  # The hold-out comes from these two sources, so every variant is scored on both kinds of text.
  data.train:
    - &prose {name: prose, path: /usr/share/doc/linux-doc-6.1/html/_sources, weight: 95}
    - &code {name: code, path: python-stdlib, weight: 5}
  stages:
    main: {steps: 360}
    anneal: {steps: 40}
seeds: [1, 2, 3]
variants:
  code-5: {}
  code-25: {stages.anneal.data.train: [{<<: *prose, weight: 75}, {<<: *code, weight: 25}]}
  code-50: {stages.anneal.data.train: [{<<: *prose, weight: 50}, {<<: *code, weight: 50}]}
  code-75: {stages.anneal.data.train: [{<<: *prose, weight: 25}, {<<: *code, weight: 75}]}
  code-100: {stages.anneal.data.train: [*code]}
