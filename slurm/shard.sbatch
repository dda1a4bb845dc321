#!/usr/bin/env bash
#SBATCH --job-name=longcarry-shard
#SBATCH --output=longcarry-shard-%A-%a.log
#SBATCH --open-mode=append
#SBATCH --cpus-per-task=16
#SBATCH --requeue
#
#   sbatch --array 0-31 -p PARTITION -A ACCOUNT -t TIME slurm/shard.sbatch INPUT... --out DIR --tokenizer NAME
#
# The shards are those that one `longcarry shard` would write. After a failure or a time limit, submit it again,
# with an array of any size. It reads the same site file as train.sbatch: see docs/cluster.md.
set -eo pipefail

fail() { echo "shard.sbatch: $*" >&2; exit 2; }
[[ $SLURM_JOB_ID ]] || fail "submit this script with sbatch"

tasks=${SLURM_ARRAY_TASK_COUNT:-1}
((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1 == tasks)) || fail "give --array one unbroken range, such as 0-31"

srun_options=() container=() site=${LONGCARRY_SITE:-$HOME/.config/longcarry/site.sh}
# shellcheck source=/dev/null
[[ -z $LONGCARRY_SITE && ! -e $site ]] || source "$site"
PATH=$PATH:$PWD/.venv/bin  # where `make setup` installs it

srun --ntasks 1 --cpus-per-task "$SLURM_CPUS_PER_TASK" --export=ALL "${srun_options[@]}" "${container[@]}" \
  longcarry shard --task "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$tasks" --workers "$SLURM_CPUS_PER_TASK" "$@"
