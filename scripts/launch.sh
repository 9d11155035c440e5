#!/usr/bin/env bash
# One process for each GPU of this machine:  scripts/launch.sh 8 --config=configs/qwen7b_zero3.py
# PYTHON chooses the interpreter, and PORT the coordinator's port.
set -u

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 PROCESSES [arguments of jtrain]" >&2
    exit 2
fi
export WORLD_SIZE=$1 LOCAL_WORLD_SIZE=$1 MASTER_ADDR=127.0.0.1 MASTER_PORT=${PORT:-29500}
shift

# Job control gives each process its own group, so that Ctrl-C reaches it only once: a second signal skips the save.
set -m
pids=()
for ((rank = 0; rank < WORLD_SIZE; rank++)); do
    RANK=$rank LOCAL_RANK=$rank "${PYTHON:-python3}" -m jtrain.main "$@" </dev/null &
    pids+=($!)
done
set +m
trap 'kill -TERM "${pids[@]}" 2>/dev/null' INT TERM HUP

status=0
for pid in "${pids[@]}"; do
    # A trap interrupts `wait`, so wait until the process is really gone.
    until wait "$pid"; code=$?; ! kill -0 "$pid" 2>/dev/null; do :; done
    ((status)) || status=$code
done
exit "$status"
