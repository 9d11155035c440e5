#!/usr/bin/env bash
# Sixty-four GPUs:  sbatch scripts/train.slurm --config.data.train=/shared/chats.jsonl
# Submit it from a folder that all nodes mount, with jtrain's environment active. Submit it again to resume.
#SBATCH --job-name=jtrain
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# Ten minutes before the limit, SIGTERM makes the run save and stop.
#SBATCH --signal=TERM@600

srun --kill-on-bad-exit=1 python -m jtrain.main --config=configs/qwen7b_zero3.py \
    --config.data.batch_size=$((8 * SLURM_JOB_NUM_NODES)) --config.sharding.within_host=true "$@"
