#!/bin/bash
# Trains under SLURM, through time limits and preemptions. Submit it with the environment active:
#   sbatch experiments/hardware/slurm.sh --config experiments/lilm1-200m.yaml
# Flags before the script's name replace the lines below. There is one task for each GPU.
#SBATCH --job-name=lilm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the limit, the run saves and puts the job back in the queue.
#SBATCH --signal=USR1@300

set -euo pipefail

exec srun --kill-on-bad-exit=0 lightning fit \
    --trainer.strategy fsdp_hybrid \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" \
    --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    "$@" \
    --ckpt_path last
