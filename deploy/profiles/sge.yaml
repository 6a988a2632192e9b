# Grid Engine. slurm.yaml explains the common keys.
type: sge
workers: 32
workers_per_job: 2
threads: 2
memory: 4GB
walltime: 2h
queue: all.q
# skysift asks for mem_free, and for slots of a parallel environment that stays on one host.
# resources: m_mem_free=2G    # where the site wants another word; for each slot
directives:
  # - -pe threads 4     # to choose the parallel environment yourself
  - -V              # pass on this shell's environment
