# PBS Pro, OpenPBS or Torque. slurm.yaml explains the common keys.
type: pbs
workers: 64
workers_per_job: 8
threads: 2
memory: 4GB
walltime: 2h
queue: workq
directives:
  - -V              # pass on this shell's environment, with any S3 credentials
# resources: nodes=1:ppn=16,mem=32gb    # for Torque, in place of select=1:ncpus=16:mem=...
