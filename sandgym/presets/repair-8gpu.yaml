# The same on eight 80 GB GPUs: four ranks train all the weights of an 8B model, and four vLLM servers sample.
extends: repair-1gpu
model: Qwen/Qwen3-8B
template_options:
  enable_thinking: false
engine:
  name: vllm
  gpus: [4, 5, 6, 7]
  weights_dir: /dev/shm  # each sync writes the whole model here
concurrency: 128
steps: 200
groups_per_step: 32
max_refills: 32
max_staleness: 2
learner:
  ranks: 4
  lr: 1.0e-6
  lora: null
