# HTCondor, in a pool with a shared file system. slurm.yaml explains the common keys.
type: htcondor
workers: 100
threads: 2
memory: 4GB
disk: 1GB           # of a job
directives:         # lines of the submit file
  - requirements = (OpSys == "LINUX")
# - getenv = True   # this shell's whole environment, if the pool allows it
