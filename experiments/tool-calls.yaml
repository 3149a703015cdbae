# A sentence becomes a JSON tool call: a few labelled examples, then sentences with only a checker.
# It downloads SmolLM2-135M-Instruct. Afterwards:
#   lightning export --ckpt_path tool-calls --out tool-calls.gguf --dtype q4_0
seed_everything: 1
evaluate: {answers: [json_match]}
keep_best: val/json_match

model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}
  optimizer:
    class_path: AdamW
    init_args: {lr: 0.001}
  schedule:
    class_path: WarmupStableDecay
    init_args: {warmup_steps: 5, decay_fraction: 0.5, final_ratio: 0.2}

data:
  train: experiments/tool_calls/labelled.jsonl  # make_data.py beside it writes all three tables
  val: experiments/tool_calls/held-out.jsonl
  chat_template: chatml  # the model's own adds a system message to every sentence
  seq_len: 256
  batch_size: 1
  micro_batch_size: 2

stages:
  examples: {steps: 60}
  reward:
    steps: 30
    data.train: experiments/tool_calls/unlabelled.jsonl
    data.batch_size: 8  # sentences, each answered group_size times
    model.objective:
      class_path: GRPO
      init_args: {reward: experiments.tool_calls.checker.reward, group_size: 4, max_new_tokens: 40}
    model.schedule: {class_path: WarmupStableDecay, decay_fraction: 0.5}
