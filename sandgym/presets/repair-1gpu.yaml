# The repair recipe on real repositories, for one 80 GB GPU and Docker. It has never run: see docs/repair.md.
model: Qwen/Qwen3-4B-Instruct-2507
tasks:
  - path: data/swe-smith
    made_by: sandgym tasks import SWE-bench/SWE-smith --split train --skip-broken --out data/swe-smith
provider: docker
concurrency: 32  # the KV cache holds about so many episodes
dtype: bfloat16
float32_head: true
engine: vllm
agent:
  name: bash
  drop_old_output: true
limits:
  turns: 40
  tokens_per_turn: 1024
  context: 16384
  observation_bytes: 4000
steps: 100
groups_per_step: 16
group_size: 8
max_refills: 16
learner:
  lr: 2.0e-5
  warmup_steps: 5
  mini_batches: 4
  micro_batch_tokens: 8192
  gradient_checkpointing: true
  lora:
    rank: 32
loss:
  advantage: dr_grpo
  clip_high: 0.28
eval:
  tasks:
    - path: data/swe-bench-verified
      made_by: sandgym tasks import princeton-nlp/SWE-bench_Verified --split test --out data/swe-bench-verified
eval_every: 0  # before and after only, so that no choice is made on it
