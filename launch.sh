#!/usr/bin/env bash
# Sets up .venv on first use, then runs one of:
#   ./launch.sh train | eval | infer [FLAGS] [dotted.key=value ...]     NUM_PROCESSES=2 for two ranks, on CPUs too
#   ./launch.sh test [PYTEST ARGUMENTS]
#   ./launch.sh setup                                                   installs the development tools too, as test does
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

fail() {
    echo "error: $1" >&2
    exit 2
}

# $1 is the extra to install: all, or dev, which includes it.
set_up() {
    local wanted python=${PYTHON:-python3}
    wanted="$root $(cat "$root/setup.cfg" "$root/constraints.txt" | cksum)"
    [[ -f $venv/installed && ($(<"$venv/installed") == "$wanted $1" || $(<"$venv/installed") == "$wanted dev") ]] && return
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "Stepkeel needs Python 3.11 or newer. Name one with PYTHON=/path/to/python."
    echo "Installing into $venv. This takes a few minutes, once." >&2
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "${root}[$1]"
    echo "$wanted $1" >"$venv/installed"
}

launch() {
    local processes=${NUM_PROCESSES:-1} options=()
    [[ $processes =~ ^[1-9][0-9]*$ ]] || fail "NUM_PROCESSES is '$processes'; set it to a whole number from 1."
    set_up all
    ((processes > 1)) || exec "$venv/bin/python" -m engines.main "$@"
    # --multi_gpu is the only flag with which Accelerate starts several ranks without MPI, GPUs or not.
    options=(--multi_gpu --num_processes "$processes" --num_machines 1 --mixed_precision no --dynamo_backend no)
    options+=(--main_process_port "${MAIN_PROCESS_PORT:-$(free_port)}")
    exec "$venv/bin/accelerate" launch "${options[@]}" -m engines.main "$@"
}

free_port() {
    "$venv/bin/python" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

case ${1:-} in
    train | eval | infer) launch --mode "$@" ;;
    test)
        set_up dev
        cd "$root"
        exec "$venv/bin/python" -m pytest --numprocesses 2 --dist loadfile "${@:2}"
        ;;
    setup) set_up dev ;;
    *) fail "usage: ./launch.sh train | eval | infer | test | setup [ARGUMENTS]" ;;
esac
