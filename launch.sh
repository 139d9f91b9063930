#!/usr/bin/env bash
# Sets up .venv on first use, then runs one of:
#   ./launch.sh train | eval | infer [FLAGS] [dotted.key=value ...]     NUM_PROCESSES=2 for two ranks, on CPUs too
#   ./launch.sh test [PYTEST ARGUMENTS]
#   ./launch.sh setup                                                   installs the development tools too, as test does
# A recipe's extra is installed when the recipe is first asked for. EXTRAS="heic mesh" adds others, as for your own task.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

fail() {
    echo "error: $1" >&2
    exit 2
}

# Installs Stepkeel, and those of the extras "$@" that are missing. `installed` lists what is there, and for which pins.
set_up() {
    local pins have= missing= extra python=${PYTHON:-python3}
    pins="$root $(cat "$root/setup.cfg" "$root/constraints.txt" | cksum)"
    if [[ -f $venv/installed && $(<"$venv/installed") == "$pins "* ]]; then
        have=$(<"$venv/installed")
        have=${have#"$pins"}
    fi
    for extra in "$@"; do
        sed -n '/^.options.extras_require/,/^.options.entry/p' "$root/setup.cfg" | grep -xF -- "$extra =" >/dev/null ||
            fail "There is no extra '$extra'. setup.cfg lists them."
        [[ "$have " == *" $extra "* || "$have " == *" dev "* ]] || missing+=" $extra"
    done
    [[ -n $have && -z $missing ]] && return
    if [[ -z $have ]]; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            fail "Stepkeel needs Python 3.11 or newer. Name one with PYTHON=/path/to/python."
        echo "Installing Stepkeel into $venv. This takes a few minutes, once." >&2
        "$python" -m venv "$venv"
    fi
    [[ -z $missing ]] || echo "Installing the extras:$missing." >&2
    extra=${missing# }
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "$root${extra:+[${extra// /,}]}"
    echo "$pins${have:- core}$missing" >"$venv/installed"
}

launch() {
    local processes=${NUM_PROCESSES:-1} options=() extras=()
    [[ $processes =~ ^[1-9][0-9]*$ ]] || fail "NUM_PROCESSES is '$processes'; set it to a whole number from 1."
    set_up
    read -ra extras <<<"$("$venv/bin/python" -m engines.configuration.extras "$@") ${EXTRAS:-}"
    ((${#extras[@]} == 0)) || set_up "${extras[@]}"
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
