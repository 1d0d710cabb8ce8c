#!/usr/bin/env bash
# The 2015 paper's table, one cell for each job. From the checkout, install once on a GPU node, then submit:
#   scripts/jaxdqn bench atari-nature && sbatch scripts/paper.sbatch
# and afterwards: CELL=collect scripts/study paper
#SBATCH --array=0-19
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=TERM@300
CELL=$SLURM_ARRAY_TASK_ID srun scripts/study paper
