#!/usr/bin/env bash
# Trains with one process for each GPU. Give it at least a task a step for each:
#   sbatch --nodes=2 launch/slurm.sh --config cifar_fs --config.train.meta_batch=8 ...
# SIGTERM comes two minutes before the time limit, so the run is saved; submit it again to resume.
#SBATCH --job-name=lapid
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
export LAPID_DISTRIBUTED=1
export JAX_PLATFORMS="${JAX_PLATFORMS:-cuda,cpu}"
# Pre-emption and scancel send SIGTERM to this script as well as to the tasks. It must outlive them, and must not
# `exec` srun, which would answer that signal by killing them before they have saved.
trap : TERM
srun --kill-on-bad-exit=1 lapid train "$@"
