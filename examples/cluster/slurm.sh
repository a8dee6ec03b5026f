#!/usr/bin/env bash
# Usage, in a clone on the shared file system: sbatch examples/cluster/slurm.sh tasks=/shared/tasks
# It asks for two GPU nodes and two CPU nodes. A requeued job goes on from its last checkpoint.
#SBATCH --job-name=sandgym --requeue --time=24:00:00
#SBATCH --nodes=2 --gpus-per-node=8 --exclusive
#SBATCH hetjob
#SBATCH --nodes=2 --exclusive
set -euo pipefail
source .venv-vllm/bin/activate

mapfile -t gpu_nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_0")
head=${gpu_nodes[0]}:6379

# This script runs on the first node. Ray is given none of its GPUs, as they are vLLM's.
ray start --head --port=6379 --num-gpus=0 --num-cpus=0 --include-dashboard=false --disable-usage-stats
srun --het-group=0 --nodes=1 --ntasks=1 --nodelist="${gpu_nodes[1]}" \
    ray start --address="$head" --num-gpus=8 --block &
srun --het-group=1 --ntasks-per-node=1 \
    ray start --address="$head" --resources='{"sandboxes": 4}' --block &

# Ray hides GPUs from its own actors only, so the vLLM servers still see them.
sandgym train examples/cluster/train.yaml "$@" --out "/shared/runs/$SLURM_JOB_ID" --resume
