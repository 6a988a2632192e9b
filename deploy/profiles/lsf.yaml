# IBM Spectrum LSF. slurm.yaml explains the common keys.
type: lsf
workers: 64
workers_per_job: 8
threads: 2
memory: 4GB
walltime: 2h
queue: normal
# account: astro    # the project
