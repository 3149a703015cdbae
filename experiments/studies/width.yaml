# A first study: does twice the width pay, on the same tokens? Six short runs.
base: [../quickstart.yaml]
settings: {trainer.max_steps: 150, validate_every: 50}
seeds: [1, 2, 3]
variants:  # the first is the baseline
  narrow: {}
  wide: {model.config.n_embd: 256}
