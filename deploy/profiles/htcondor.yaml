# HTCondor, in a pool with a shared file system. slurm.yaml explains the common keys.
type: htcondor
workers: 100
threads: 2
memory: 4GB
disk: 1GB           # of a job
directives:         # lines of the submit file
  - getenv = True
