# A starting point for two 80 GB GPUs and Docker: the learner on GPU 0, and vLLM on GPU 1. See docs/status.md.
# Give it tasks: sandgym train gpu tasks=my/train eval.tasks=my/held-out
model: Qwen/Qwen3-4B-Instruct-2507
tasks: starter
provider: docker
concurrency: 64
device: cuda:0
dtype: bfloat16
float32_head: true
engine:
  name: vllm
  gpus: [1]
limits:
  turns: 30
  tokens_per_turn: 1024
  context: 16384
steps: 200
groups_per_step: 16
group_size: 8
max_refills: 32
max_staleness: 2
learner:
  lr: 2.0e-5
  warmup_steps: 5
  mini_batches: 4  # with one update a step, nothing would be clipped
  micro_batch_tokens: 8192
  gradient_checkpointing: true
  lora:
    rank: 32
loss:
  advantage: dr_grpo
  clip_high: 0.28
eval_every: 20
