# Grid Engine. slurm.yaml explains the common keys.
type: sge
workers: 32
workers_per_job: 2
threads: 2
memory: 4GB
walltime: 2h
queue: all.q
# Each site names its own resources, so ask for a job's memory and cores here too.
resources: m_mem_free=2G    # for each slot
directives:
  - -pe smp 4
  - -V              # pass on this shell's environment
