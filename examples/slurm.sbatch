#!/bin/bash
# sbatch examples/slurm.sbatch --config PRESET task.root=DIR ...
# Preempted or out of time, the job saves, goes back in the queue and resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run_dir=${RUN_DIR:-outputs/job_$SLURM_JOB_ID} # on storage that every node shares; a requeued job keeps its id
main_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120 # seconds that ranks get to save after a SIGTERM

# The machine's rank is only known inside each task, hence the inner shell.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --multi_gpu --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$main_host" --main_process_port 29500 \
    -m engines.main --mode train --run_dir "$run_dir" train.max_minutes=225 checkpoint.every_minutes=15 "$@"

if grep -q '"state": "paused"' "$run_dir/status.json"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
