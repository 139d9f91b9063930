#!/bin/bash
# sbatch examples/slurm.sbatch --config PRESET task.root=DIR ...
# Preempted or out of time, the job saves, goes back in the queue and resumes.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run_dir=${RUN_DIR:-outputs/job_$SLURM_JOB_ID} # on storage that every node shares; a requeued job keeps its id
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000)) OMP_NUM_THREADS=1

# One task per GPU, with no launcher between: a launcher kills its ranks 30 s after a SIGTERM, saved or not, and
# PyTorch 2.11 cannot be told to wait longer. A task's rank is only known inside it, hence the inner shell.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    exec python -m engines.main "$@"' rank \
    --mode train --run_dir "$run_dir" train.max_minutes=225 checkpoint.every_minutes=15 "$@"

if grep -q '"state": "paused"' "$run_dir/status.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
