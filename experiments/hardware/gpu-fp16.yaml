# One older GPU without bf16, such as a V100 or a T4: float16 with loss scaling.
# A V100 needs torch's CUDA 12.6 build (cu126). The default build starts at the T4.
model:
  compile: false  # Triton needs compute capability 8.0 for full support
data:
  micro_batch_size: 2
trainer:
  accelerator: cuda
  devices: 1
  precision: 16-mixed
