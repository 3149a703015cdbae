# Every GPU of one machine, with weights, gradients and optimizer state sharded over them.
trainer:
  strategy: fsdp
  devices: auto
