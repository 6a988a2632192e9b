#!/usr/bin/env bash
# Scan a cube on the threads of one allocation, from a shell that has skysift on its PATH:
#     sbatch deploy/scan.sbatch CUBE OUT [OPTION]...
# Add `--cluster slurm.yaml` to use many nodes: this job then needs only 2 cores, for the scheduler.
# After a time limit or a node failure, the same line resumes.
#SBATCH --job-name=skysift-scan
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

cube=${1:?usage: sbatch scan.sbatch CUBE OUT [OPTION]...}
output=${2:?usage: sbatch scan.sbatch CUBE OUT [OPTION]...}
shift 2

# Not every site confines a job to its cores.
export DASK_NUM_WORKERS=$SLURM_CPUS_PER_TASK
# With exec, Slurm's SIGTERM reaches skysift, which releases its claim and cancels its jobs.
exec skysift scan "$cube" --output "$output" "$@"
