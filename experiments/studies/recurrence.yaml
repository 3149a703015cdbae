# Does a gated linear recurrence (experiments/recurrence.py) beat the convolution at equal FLOPs?
# Run it from the folder that holds experiments/.
base: base/linux-doc.yaml
settings: {trainer.max_steps: 300}
seeds: [1, 2, 3]
equal: flops
variants:
  conv: {model.config.layer_types: [conv, conv, attention, attention]}
  recurrence:
    model.config.layer_types:
      - &mixer {class_path: experiments.recurrence.GatedRecurrence, init_args: {memory: 16}}
      - *mixer
      - attention
      - attention
