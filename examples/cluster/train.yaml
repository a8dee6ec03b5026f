# The run that slurm.sh and kuberay.yaml start: vLLM on the head node's eight GPUs, eight ranks on a second node, and
# sandboxes on CPU nodes. /shared is a file system that all nodes mount.
extends: ../eight_gpus.yaml
engine:
  name: vllm
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  weights_dir: /shared/weights
provider: local
concurrency: 512
groups_per_step: 32
workers: 8
ray:
  address: auto
  worker_resources: {sandboxes: 1}
learner:
  ranks: 8
