# From nothing to a toy that answers, with no download: a little pretraining on the source of
# Python's standard library, then conversations. Afterwards: lightning chat --ckpt_path chat
seed_everything: 1
validate_every: 100
checkpoint_every: 100
sample_prompts: ["What is the capital of France?", "Who are you?"]
sample_tokens: 30

model:
  config:
    n_layer: 4
    n_conv_layers: 2
    n_embd: 96
    n_head: 4
    kv_heads: 2
    intermediate_size: 256
    max_seq_len: 256
    attn_dropout_p: 0
    resid_dropout_p: 0
  optimizer:
    class_path: Muon
    init_args: {lr: 0.01}
  schedule:  # no decay, so that the chat stage can change without moving it
    class_path: WarmupStableDecay
    init_args: {warmup_steps: 20, decay_fraction: 0}

data:
  train: {path: python-stdlib, max_tokens: 1000000}
  tokenizer: bpe:1024  # the chat stage adds ChatML's two control tokens
  seq_len: 256
  batch_size: 6
  val_fraction: 0.03

stages:
  pretrain: {steps: 300}
  chat:
    steps: 200
    data.train:
      - {path: experiments/chats/toy.jsonl, weight: 3}  # made by make_toy.py beside it; or your own
      - {stage: pretrain, weight: 1}  # without its text, so small a model forgets all of it
    model.schedule: {class_path: WarmupStableDecay, decay_fraction: 1}
