# Every GPU of one machine, each with a whole copy of the model. The first choice while it fits.
trainer:
  strategy: ddp
  devices: auto
