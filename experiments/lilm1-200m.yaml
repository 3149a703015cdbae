# The reference model, 262M parameters, on 5.2B tokens of FineWeb-Edu: 20 for each parameter.
# Made for CUDA. Add an overlay from hardware/ to say which devices.
seed_everything: 1
validate_every: 250
checkpoint_every: 250

model:
  config:
    vocab_size: 49152
    n_layer: 16
    n_conv_layers: 10
    n_embd: 1024
    n_head: 16
    kv_heads: 4
    intermediate_size: 2752
    kernel_size: 4
    attn_dropout_p: 0.1
    resid_dropout_p: 0.05
    max_seq_len: 2048
    rope_theta: 10000.0
    use_native_gqa: true
    activation_checkpointing: false
  optimizer:
    class_path: AdamW
    init_args: {lr: 6.0e-4, weight_decay: 0.1}
  schedule:
    class_path: Cosine  # warms up over the first twentieth of the run
  compile: true

data:
  train:
    path: HuggingFaceFW/fineweb-edu
    subset: sample-10BT
    max_tokens: 5300000000  # streamed once into 11 GB of cache
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 256  # half a million tokens a step
  micro_batch_size: 8  # lower it if memory runs out; the result stays the same

trainer:
  max_steps: 10000
