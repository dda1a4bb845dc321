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
unset SLURM_TIME_FORMAT  # this script reads scontrol's times

# Only this shell gets the time limit's warning. srun hands it on to the ranks, which save and exit with 0.
step='' out_of_time='' earliest=0
warned() {
  if ((SECONDS < earliest)); then
    { sleep $((earliest - SECONDS)); kill -USR1 $$; } &
  else
    out_of_time=1
    [[ $step ]] || return 0
    kill -USR1 "$step" || true
    requeue_if_still_running &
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

# The ranks report on standard error (see launch/runtime/reports.py), and srun says there which of them have died.
# This file keeps both for all starts of the job, in lines of: START EVENT RANK NODE [DETAIL ...]
reports=$PWD/.longcarry-$SLURM_JOB_ID.reports
start=${SLURM_RESTART_COUNT:-0}
((start)) || rm -f "$reports"
if ! touch "$reports"; then
  echo "train.sbatch: this folder cannot be written, so the job will not be requeued after a crash" >&2
  reports=$(mktemp)
  is_forgetful=1
fi
forget_unless_requeued() { [[ $(scontrol show job "$SLURM_JOB_ID") != *" Restarts=$start "* ]] || rm -f "$reports"; }
trap forget_unless_requeued EXIT

# Passes standard error on to the log, without the reports.
take_reports() {
  trap '' TERM USR1
  set +e
  local line rank
  while IFS= read -r line || [[ $line ]]; do
    if [[ $line =~ ^(.*)longcarry-report:\ (.*) ]]; then
      echo "$start ${BASH_REMATCH[2]}" >>"$reports"
      printf %s "${BASH_REMATCH[1]}"
      continue
    fi
    printf '%s\n' "$line"
    if [[ $line =~ srun:\ error:\ ([^ ]+):\ tasks?\ ([0-9,-]+): ]]; then
      for rank in $(scontrol show hostnames "rank[${BASH_REMATCH[2]}]"); do
        echo "$start died ${rank#rank} ${BASH_REMATCH[1]}" >>"$reports"
      done
    fi
  done
}

# This start's reports of an event, as RANK NODE [DETAIL ...].
reported() { sed -n "s/^$start $1 //p" "$reports"; }
# The last report of an event in any start.
last_report() { awk -v event="$1" '$2 == event { last = $0 } END { print last }' "$reports"; }

# srun signals the ranks only after one has died. So if the first to die had a signal, it was somebody's request.
was_asked_to_stop() {
  awk -v start="$start" '
    $1 != start { next }
    $2 == "signalled" { signalled[$3] = 1 }
    $2 == "died" && first == "" { first = $3 }
    END { exit !(first in signalled) }' "$reports"
}

# The first rank to die of its own accord. If ranks on several nodes raised errors, the cause is not one node.
node_of_crash() {
  awk -v start="$start" '
    $1 != start { next }
    $2 ~ /^(cut-off|signalled)$/ { excused[$3] = 1 }
    $2 == "crashed" { crashed[$3] = 1; if (!($4 in raised)) nodes_that_raised++; raised[$4] = 1 }
    $2 == "died" { dead[++deaths] = $3; node[$3] = $4 }
    $2 == "started" { node[$3] = $4 }
    END {
      for (death = 1; death <= deaths; death++) {
        rank = dead[death]
        if (rank in excused && !(rank in crashed)) continue
        if (!(rank in crashed) || nodes_that_raised == 1) print node[rank]
        exit
      }
      # Once srun ends a step, it lists no more killed ranks. But those are the ranks that left no report.
      for (rank in node) if (!(rank in excused)) silent[node[rank]] = 1
      for (name in silent) count++
      if (count == 1) for (name in silent) print name
    }' "$reports"
}

# The nodes of the ranks that are furthest behind, unless most are. A rank too frozen to give its position is last.
nodes_of_hang() {
  awk -v start="$start" -v nodes="$nodes" '
    $1 != start { next }
    $2 != "avoided" { node[$3] = $4 }
    $2 ~ /^(stuck|cut-off|signalled)$/ && !($3 in position) { position[$3] = $5 + 0 }
    END {
      for (rank in node) if (!(rank in position)) position[rank] = -1
      for (rank in node) if (least == "" || position[rank] < least) least = position[rank]
      for (rank in node) if (position[rank] == least) behind[node[rank]] = 1
      for (name in behind) count++
      if (count == 1 || 2 * count <= nodes) for (name in behind) print name
    }' "$reports"
}

nodes_at_fault() {
  if [[ $(reported unfit) ]]; then
    reported unfit | sed -n 1p | cut -d' ' -f4- | tr ' ' '\n'
  elif [[ $(reported stuck) ]]; then
    nodes_of_hang
  else
    node_of_crash
  fi
}

# The nodes in a field of the job's record, one a line.
nodes_in() {
  [[ $job =~ [[:space:]]$1=([^[:space:]]+) && ${BASH_REMATCH[1]} != '(null)' ]] || return 0
  scontrol show hostnames "${BASH_REMATCH[1]}"
}
# Filters that take a list of lines.
without() { grep -vxFf <(echo "$1"); }
among() { grep -xFf <(echo "$1"); }

# The nodes on which the job could run: those that are up, and that are equipped as one of its present nodes is.
usable_nodes() {
  local equipment='%c %G' usable
  [[ $job == *' Features=(null) '* ]] || equipment+=' %f'
  usable=$(
    sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format="%N %T %m $equipment" |
      awk -v present=" $(nodes_in NodeList | tr '\n' ' ')" -v memory="${SLURM_MEM_PER_NODE:-0}" \
        -v reservation="$SLURM_JOB_RESERVATION" '
        { kind = $4 " " $5 " " $6 }
        index(present, " " $1 " ") { wanted[kind] = 1; kind_of[$1] = kind }
        $3 < memory + 0 { next }
        $2 ~ /^(idle|mixed|allocated|completing|planned)[-+~#%]?$/ { kind_of[$1] = kind }
        reservation && $2 == "reserved" { kind_of[$1] = kind }
        END { for (name in kind_of) if (kind_of[name] in wanted) print name }'
  )
  if [[ $SLURM_JOB_RESERVATION ]]; then
    among "$(job=$(scontrol show reservation "$SLURM_JOB_RESERVATION") nodes_in Nodes)" <<<"$usable"
  else
    echo "$usable"
  fi
}

# Sets `avoided` to these nodes and then those avoided before, as far as the job can spare them.
# It also sets `before` and `own_exclusions`, which are the user's.
choose_nodes_to_avoid() {
  local usable spare
  before=$(last_report avoided | cut -d' ' -f3- | tr ' ' '\n')
  own_exclusions=$(nodes_in ExcNodeList | without "$before")
  usable=$(usable_nodes | without "$own_exclusions")
  spare=$(($(wc -w <<<"$usable") - nodes))
  avoided=$(printf '%s\n' "$1" "$before" | awk 'NF && !seen[$0]++' | without "$(nodes_in ReqNodeList)" |
    awk -v spare="$spare" 'NR <= spare')
}

give_up() { echo "train.sbatch: not requeueing, $*"; exit "$status"; }

# The ranks keep the same count, but only those that live to open the run folder. It also sets `saved_in`.
give_up_unless_restarts_are_left() {
  local limit in_vain
  limit=$(last_report started | cut -d' ' -f5)
  [[ $limit =~ ^[0-9]+$ ]] || give_up "as no rank has ever got as far as reading the config"
  saved_in=$(last_report saving | cut -d' ' -f1)
  in_vain=$((start - ${saved_in:--1} - 1))
  ((in_vain < limit)) || give_up "as it has had train.max_restarts=$limit without a new checkpoint"
}

# Ranks that hang, or save too slowly, would run into the time limit, and SLURM does not requeue a job that has.
requeue_if_still_running() {
  local left status=0
  set +e
  [[ $(scontrol show job "$SLURM_JOB_ID") =~ [[:space:]]EndTime=([0-9T:-]+) ]] || return
  left=$(($(date --date="${BASH_REMATCH[1]}" +%s) - $(date +%s)))
  sleep $((left > 60 ? left - 30 : (left > 0 ? left / 2 : 0)))
  [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING*" Restarts=$start "* ]] || return
  give_up_unless_restarts_are_left
  echo "train.sbatch: requeueing, as the ranks have not stopped and the time limit is near"
  scontrol requeue "$SLURM_JOB_ID"
}

requeue_after_failure() {
  local saved_in faulty kept excluded
  [[ -z $(reported refused)$(reported ended)$is_forgetful ]] || return
  ! was_asked_to_stop || return
  give_up_unless_restarts_are_left
  [[ $saved_in || $(reported crashed) != *OutOfMemoryError* ]] || give_up "as the config does not fit in a GPU's memory"

  faulty=$(nodes_at_fault)
  choose_nodes_to_avoid "$faulty"
  kept=$(without "$avoided" <<<"$faulty" | paste -sd,)
  if [[ $(reported unfit) ]]; then
    # A fault on all ranks is the installation's, unless they share one node and the job has trained before.
    [[ $(reported unfit) == *' some '* || ($nodes == 1 && $saved_in) ]] || give_up "as every rank has that fault"
    [[ -z $kept ]] || give_up "as the job cannot be scheduled without $kept"
  fi

  echo "train.sbatch: requeueing after a failure${faulty:+ on $(paste -sd, <<<"$faulty")}"
  [[ -z $kept ]] || echo "train.sbatch: keeping $kept, as the job cannot be scheduled otherwise"
  trap '' TERM  # the requeue sends one to all that this shell runs, and only a pending job's exclusions can change
  [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING* ]] || return  # it may have been cancelled meanwhile
  scontrol requeue "$SLURM_JOB_ID" || return
  [[ $avoided != "$before" ]] || return
  echo "$start avoided $(paste -sd' ' <<<"$avoided")" >>"$reports"
  [[ -z $avoided ]] || echo "train.sbatch: avoiding $(paste -sd, <<<"$avoided")"
  excluded=$(printf '%s\n' "$own_exclusions" "$avoided" | grep . | paste -sd,)
  scontrol update "JobId=$SLURM_JOB_ID" "ExcNodeList=$excluded"
}

# Waits for a child, and returns its status. A signal ends a plain `wait` early.
wait_for() {
  while kill -0 "$1" 2>/dev/null; do wait "$1"; done
  wait "$1"
}

# SLURM repeats its signal to a step that was slow to die, a minute later, and a requeued job's steps count from 0
# again. So every other start uses up that number, or it could get the signal that was meant for the start before.
((start % 2 == 0)) || srun --nodes 1 --ntasks 1 true 2>/dev/null || true

exec {errors}> >(take_reports >&2)
listener=$!
LONGCARRY_REPORTS=1 srun --nodes "$nodes" --ntasks "$ranks" --cpus-per-task "$cpus" "${geometry[@]}" \
  --kill-on-bad-exit=1 --export=ALL "${srun_options[@]}" "${container[@]}" longcarry train "$@" 2>&"$errors" &
step=$!
exec {errors}>&-
[[ -z $out_of_time ]] || warned  # the warning came before the ranks did
set +e
wait_for "$step"
status=$?
wait_for "$listener"

# A cancelled job is no longer RUNNING, and SLURM requeues by itself after a node's failure.
job=$(scontrol show job "$SLURM_JOB_ID")
[[ $job == *JobState=RUNNING* ]] || exit "$status"
preempted=$([[ $job =~ PreemptTime=[0-9] ]] && echo 1)
# A rank may crash after all have saved. 138: the warning reached the ranks before they had begun to listen.
stopped_as_planned=$([[ $status =~ ^(0|138)$ || $(reported ended) == *' 0' ]] && echo 1)
if [[ $preempted || ($out_of_time && $stopped_as_planned) ]]; then
  echo "train.sbatch: requeueing, $([[ $preempted ]] && echo "as the job was preempted" || echo "before the time limit")"
  scontrol requeue "$SLURM_JOB_ID"
elif ((status)); then
  requeue_after_failure
fi
exit "$status"
