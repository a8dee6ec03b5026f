# A 135M model repairs bugs in HumanEval's functions: a warm start, and then GRPO. See docs/repair.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16  # on a CPU without it, float32 is faster
engine: embedded
tasks: sandgym.repair:TASKS
agent:
  name: bash
  system: Answer with one shell command.
rewards:
  - name: sandgym.repair.rewards:plausible_edits
    weight: 2.0
drop_groups_by: reward
limits:
  turns: 6
  tokens_per_turn: 64
  observation_bytes: 1500
  command_seconds: 5
concurrency: 64
steps: 72
sft_steps: 40
sft_batch: 8
sft_lr: 1.0e-4
groups_per_step: 6
group_size: 4
max_refills: 0
learner:
  lr: 2.0e-5  # at twice this, the policy collapses onto a few edits
  warmup_steps: 3
loss:
  advantage: dr_grpo
eval_every: 0
checkpoint_every: 40
keep_checkpoints: null  # for the warm start's
