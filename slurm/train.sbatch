#!/usr/bin/env bash
#SBATCH --job-name=longcarry
#SBATCH --output=longcarry-%j.log
#SBATCH --open-mode=append
#SBATCH --mincpus=8
#
#   sbatch -N 4 --gpus-per-node 8 -p PARTITION -A ACCOUNT -t TIME slurm/train.sbatch CONFIG [key=value ...]
#
# Nothing here needs editing. Modules and containers go in the site file: see docs/cluster.md.
set -eo pipefail

fail() { echo "train.sbatch: $*" >&2; exit 2; }
[[ $SLURM_JOB_ID ]] || fail "submit this script with sbatch"
(($#)) || fail "give a YAML file or a recipe's name after the script's"

srun_options=()
container=()
site=${LONGCARRY_SITE:-$HOME/.config/longcarry/site.sh}
if [[ $LONGCARRY_SITE || -e $site ]]; then
  # shellcheck source=/dev/null
  source "$site"
fi
PATH=$PATH:$PWD/.venv/bin  # where `make setup` installs it
((${#container[@]} + ${#srun_options[@]})) || command -v longcarry >/dev/null ||
  fail "longcarry is not on PATH; activate its environment before sbatch, or in $site"

# One rank a GPU. Without GPUs, or with --gpus-per-task, one a task.
nodes=$SLURM_JOB_NUM_NODES
ranks=${SLURM_NTASKS:-$((nodes * ${SLURM_NTASKS_PER_NODE:-1}))}
geometry=()
if ((${SLURM_GPUS_ON_NODE:-0})) && [[ -z $SLURM_GPUS_PER_TASK ]]; then
  ranks=$((nodes * SLURM_GPUS_ON_NODE))
  [[ -z $SLURM_GPUS || ${SLURM_GPUS##*:} == "$ranks" ]] ||
    fail "--gpus=$SLURM_GPUS is spread unevenly over $nodes nodes; ask with --gpus-per-node"
  geometry=(--ntasks-per-node "$SLURM_GPUS_ON_NODE")
fi

# The ranks share out the CPUs of the smallest node. Some SLURM releases would give each only one.
cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d'(' -f1 | sort -n | sed -n 1p)
cpus=$((cpus / ((ranks + nodes - 1) / nodes)))
((cpus)) || { cpus=1; geometry+=(--overcommit); }
unset SLURM_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_TRES_PER_TASK  # srun refuses values that differ from its own

# Looked up here, because a container has no scontrol. A node's SLURM name need not resolve.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR
unset RANK WORLD_SIZE LOCAL_RANK MASTER_PORT  # any from the submitting shell

exec srun --nodes "$nodes" --ntasks "$ranks" --cpus-per-task "$cpus" "${geometry[@]}" \
  --kill-on-bad-exit=1 --export=ALL "${srun_options[@]}" "${container[@]}" longcarry train "$@"
