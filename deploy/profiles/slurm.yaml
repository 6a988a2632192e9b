# The command holds the scheduler, and keeps worker jobs in the queue until it ends.
type: slurm
workers: 64         # in all: here 8 jobs
workers_per_job: 8
threads: 2          # of each worker, so a job asks for 16 cores
memory: 4GB         # of each worker
walltime: 2h        # of a job; one that ends is replaced
queue: compute      # the partition
wait: 2h            # give up after this long without a worker
# account: astro
# interface: ib0                  # the network that this host shares with the nodes
# directory: /scratch/me/skysift  # for the run's key and logs; the nodes must see it
# directives:                     # further #SBATCH options
#   - --constraint=avx2
# setup:                          # shell lines that run before the workers
#   - module load python/3.12
# environment:
#   AWS_ENDPOINT_URL: https://s3.example.org
