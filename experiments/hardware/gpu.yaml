# One GPU with bf16 (Ampere or newer).
model:
  compile: true
trainer:
  accelerator: cuda
  devices: 1
  precision: bf16-mixed
