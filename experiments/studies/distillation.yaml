# Does a teacher make up for half of the tokens? Train it first, as base/teacher.yaml says.
base: base/student.yaml
seeds: [1, 2, 3]
tune:
  model.optimizer.lr: [0.005, 0.01, 0.02]
variants:
  alone: {}
  alone-half: {tokens_per_parameter: 10}
  distilled-half:
    tokens_per_parameter: 10
    model.objective: {class_path: Distill, init_args: {teacher: teacher}}
  alone-long:  # as many FLOPs as distilled-half takes with its teacher's
    tokens_per_parameter: 32
