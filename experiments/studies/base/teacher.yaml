# Goes over student.yaml, for a teacher of seven times its size with the same text and hold-out:
#   lightning fit --config experiments/studies/base/student.yaml \
#       --config experiments/studies/base/teacher.yaml
name: teacher
seed_everything: 100
tokens_per_parameter: 10
model:
  config: {n_layer: 4, n_conv_layers: 2, n_embd: 128, n_head: 4, intermediate_size: 352}
  optimizer: {lr: 0.005}
data:
  batch_size: 32
