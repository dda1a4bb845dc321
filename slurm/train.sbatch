#!/usr/bin/env bash
#SBATCH --job-name=longcarry
#SBATCH --output=longcarry-%j.log
#SBATCH --open-mode=append
#SBATCH --mincpus=8
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#
#   sbatch -N 4 --gpus-per-node 8 -p PARTITION -A ACCOUNT -t TIME slurm/train.sbatch CONFIG [key=value ...]
#
# Nothing here needs editing. Modules and containers go in the site file: see docs/cluster.md.
set -eo pipefail

# Only this shell gets the time limit's warning. srun hands it on to the ranks, which save and exit with 0.
step='' out_of_time='' earliest=0
warned() {
  if ((SECONDS < earliest)); then
    { sleep $((earliest - SECONDS)); kill -USR1 $$; } &
  else
    out_of_time=1
    [[ -z $step ]] || kill -USR1 "$step" || true
  fi
}
trap warned USR1
trap : TERM  # SLURM sends the ranks their own, and this shell must outlive their saving

fail() { echo "train.sbatch: $*" >&2; exit 2; }
[[ $SLURM_JOB_ID ]] || fail "submit this script with sbatch"
(($#)) || fail "give a YAML file or a recipe's name after the script's"

# Under a limit of less than 20 minutes, the warning would come too soon. Such a job trains for half its time.
if [[ $(scontrol show job "$SLURM_JOB_ID") =~ TimeLimit=00:([01][0-9]): ]]; then
  earliest=$((10#${BASH_REMATCH[1]} * 30))
fi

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

srun --nodes "$nodes" --ntasks "$ranks" --cpus-per-task "$cpus" "${geometry[@]}" \
  --kill-on-bad-exit=1 --export=ALL "${srun_options[@]}" "${container[@]}" longcarry train "$@" &
step=$!
[[ -z $out_of_time ]] || warned  # the warning came before the ranks did
set +e
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a signal ends `wait` early
wait "$step"
status=$?

# A cancelled job is no longer RUNNING, and SLURM requeues by itself after a node's failure.
job=$(scontrol show job "$SLURM_JOB_ID")
[[ $job == *JobState=RUNNING* ]] || exit "$status"
preempted=$([[ $job =~ PreemptTime=[0-9] ]] && echo 1)
# 138: the warning reached the ranks before they had begun to listen.
if [[ $preempted || ($out_of_time && $status =~ ^(0|138)$) ]]; then
  echo "train.sbatch: requeueing, $([[ $preempted ]] && echo "as the job was preempted" || echo "before the time limit")"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
