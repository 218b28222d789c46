#!/bin/bash
# One node, with one worker for each of its GPUs.
#
#   sbatch cluster/gpu-node.sbatch job.yaml [flags of `chipmill run`]
#
# Submit from the environment that holds chipmill. Options given to sbatch override those below.
# If the job is cancelled or runs out of time, submit it again: finished tiles are kept.
#SBATCH --job-name=chipmill
#SBATCH --nodes=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=32
#SBATCH --mem=32G
#SBATCH --time=02:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=chipmill-%j.log

# With `exec`, Slurm's SIGTERM reaches chipmill itself, and its exit code is the job's.
exec chipmill run "$@" --backend cuda
