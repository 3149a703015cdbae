# What each part of race.yaml is worth. docs/findings.md has the command and the result.
base: ../race.yaml
seeds: [1, 2, 3]
variants:
  race: {}
  no bigrams: {model.config.bigram_rows: 0}
  no matches: {model.config.match_length: 0}
  fixed init and Muon:
    model.config.init: fixed
    model.optimizer: Muon
    tune: {model.optimizer.lr: [0.005, 0.01, 0.02]}
  portable:  # as race-portable.yaml
    model.config: {bigram_rows: 0, match_length: 0, rope_theta: 1000000}
    model.optimizer.lr: 0.04
    trainer.max_steps: 500
