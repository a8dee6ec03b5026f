# Bug fixing, which the stock 135M model never manages by chance: a few steps of SFT show it how, and GRPO goes on.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
engine: embedded
tasks:
  - path: bugfix
    only: [bugfix_easy]
agent:
  name: bash
  system: Answer with one shell command.
limits:
  turns: 7
  tokens_per_turn: 24
  observation_bytes: 200
  command_seconds: 5
sampling:
  temperature: 0.8
concurrency: 50
steps: 36
sft_steps: 16
sft_batch: 6
sft_lr: 1.0e-4
groups_per_step: 4
group_size: 8
max_refills: 0
learner:
  lr: 2.0e-5
  final_lr_ratio: 0.25
  micro_batch_tokens: 640
eval:
  count: 100
eval_every: 0
