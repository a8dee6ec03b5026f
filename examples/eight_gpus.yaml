# All weights of an 8B model, on one machine with eight 80 GB GPUs: four ranks, and four vLLM servers.
# sandgym train examples/eight_gpus.yaml tasks=my/train eval.tasks=my/held-out --out runs/big --resume
extends: gpu
model: Qwen/Qwen3-8B
engine:
  name: vllm
  gpus: [4, 5, 6, 7]
  weights_dir: /dev/shm  # each sync writes the whole model here
concurrency: 256
workers: 4
learner:
  ranks: 4
  lr: 1.0e-6
  lora: null
