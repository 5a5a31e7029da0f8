# GPU nodes under SLURM. Copy it, fill in your site's names, and run on a login node:
#   hpcflow run pion.yaml --cluster slurm_gpu.yaml
kind: slurm
queue: gpu
# account: my-project
walltime: "04:00:00"
jobs: {min: 0, max: 4}      # as many as there is work for

# One job: a worker for each of its GPUs.
device: gpu
workers: 4
threads: 4
memory: 240GB
directives:
  - --gres=gpu:4

# setup:                    # shell lines that run before the workers start
#   - module load cuda
# interface: ib0            # the network between nodes, if it is not the default one
