# CPU nodes under SLURM: each job has 8 workers, and each worker a team of 8 cores.
kind: slurm
# queue: compute
# account: my-project
walltime: "04:00:00"
jobs: {min: 0, max: 8}
workers: 8
threads: 8
memory: 240GB
