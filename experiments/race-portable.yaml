# Goes over race.yaml, for the best recipe that llama.cpp and stock transformers can run:
#   lightning fit --config experiments/race.yaml --config experiments/race-portable.yaml
name: race-portable
model:
  config:
    rope_theta: 1000000  # leaves more channels all but unturned, for matching tokens at any distance
    bigram_rows: 0
    match_length: 0
  optimizer:
    init_args: {lr: 0.04}
trainer:
  max_steps: 500
