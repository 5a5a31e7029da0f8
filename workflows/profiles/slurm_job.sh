#!/bin/bash
# A SLURM job script: a worker for each task, and a further turn in the queue whenever the wall time runs out.
# Fill in your site's names, and submit it:  sbatch slurm_job.sh pion.yaml
#SBATCH --job-name=hpcflow
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
##SBATCH --partition=gpu
##SBATCH --account=my-project
##SBATCH --gres=gpu:4

# Five minutes before the end, the run writes its checkpoints and exits with the status 75.
#SBATCH --signal=USR1@300
# The job then goes back into the queue, with all of its options, and adds to its log.
#SBATCH --requeue
#SBATCH --open-mode=append

# module load cuda openmpi

# --mpi names the interface of the MPI that mpi4py uses. `srun --mpi=list` shows your site's.
srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" hpcflow run "$@"
status=$?

# A step without checkpoints that is longer than the wall time would never end, so the turns are counted.
if [ "$status" -eq 75 ]; then
  [ $((${SLURM_RESTART_COUNT:-0} + 1)) -lt "${MAX_TURNS:-10}" ] && scontrol requeue "$SLURM_JOB_ID" && exit
  echo "The run is unfinished, and this was the job's last turn. Submit the script again to go on." >&2
fi
exit "$status"
