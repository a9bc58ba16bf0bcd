# Runs a worker on a node that may have nothing installed. The master puts its settings above:
# ticket, group, python (the submitter's), worker_python, setup, version, slots, walltime, and for a
# backend that sends no files: servers, token, checksum, logs.
pilot=$1
: "${PATH:=/usr/local/bin:/usr/bin:/bin}"
export PATH
here=$PWD
[ -n "$servers" ] && [ -w "$logs" ] && exec 2>>"$logs/$pilot.err"

# The shell stays until the end, since only it knows of the directory at every moment. It asks the
# worker ($!) to leave again and again: a signal can be lost between its fork and its exec.
home=
leave() {
    trap '' TERM INT HUP EXIT
    while [ -n "$!" ] && kill -TERM "$!" 2>/dev/null; do sleep 0.1; done
    rm -rf "$home"
    exit "$1"
}
trap 'leave 0' TERM INT HUP
trap 'leave $?' EXIT

# Named first and made after, since a mktemp that is ended may not have said what it made.
for folder in "${_CONDOR_SCRATCH_DIR:-${TMPDIR:-/tmp}}" /tmp; do
    home=$(mktemp -u "$folder/farm-XXXXXXXXXX") && mkdir -m 700 "$home" && break
    rmdir "$home" 2>/dev/null
    home=
done
[ -n "$home" ] && cd "$home" || exit 3
home=$PWD
(umask 077 && cat >ticket) <<TICKET
$ticket
TICKET

# ask WHAT: sends the master its standard input, and prints the answer.
ask() {
    for server in $servers; do
        set -- "$1" "${server%:*}" "${server##*:}"
        timeout 5 bash -c 'exec 3<>"/dev/tcp/$0/$1"' "$2" "$3" 2>/dev/null </dev/null || continue
        FARM_ASK="$token $1 $pilot" timeout 900 bash -c \
            'exec 3<>"/dev/tcp/$0/$1"; { echo "$FARM_ASK"; cat; printf "\0"; } >&3; cat <&3' "$2" "$3" &&
            return
    done
    echo "cannot reach the master at any of: $servers" >&2
    return 1
}

unpack() {
    [ -d runtime ] && return
    archive=$here/runtime.tar.gz
    if [ -n "$servers" ]; then
        archive=runtime.tar.gz
        ask runtime </dev/null >$archive || return
        [ "$(sha256sum <$archive)" = "$checksum  -" ] || { echo "the worker's archive is damaged" >&2; return 1; }
    fi
    tar -xzf "$archive" --no-same-owner && rm -f runtime.tar.gz
}

# The worker's own code comes first and its libraries last, so a Python that has its own uses those.
boot='import runpy, sys
sys.path[:] = [sys.argv[1] + "/worker", *filter(None, sys.path), sys.argv[1] + "/libraries"]
del sys.argv[1]
import farm.protocol, farm.workers.agent, psutil
assert farm.protocol.VERSION == '$version', "another version of farm"
sys.argv[1:] and runpy.run_module("farm.workers", run_name="__main__")'

works() { [ -n "$1" ] && "$1" -c "$boot" "$home/runtime" </dev/null && chosen=$1; }

choose() {
    works "$worker_python" 2>/dev/null || works "$python" 2>/dev/null || {
        unpack && { works "$worker_python" 2>/dev/null || works "$home/runtime/python"; }
    } || {
        # Last, a Python that only --setup provides, as `module load python` would.
        [ -d runtime ] && [ -n "$setup" ] && [ -n "$worker_python" ] &&
            eval "$(bash -c "{ $setup
} >&2; set +o posix; export -p" </dev/null | sed 's/^declare -x/export/')" && works "$worker_python"
    }
}

if ! choose 2>log; then
    {
        echo "no Python that can run the worker on $(uname -n): $(uname -sm), $(getconf GNU_LIBC_VERSION 2>&1)."
        tail -n 5 log
        echo "Name one that has pyzmq, msgpack, psutil and cloudpickle with --worker-python."
    } >last
    cat last >&2
    [ -z "$servers" ] || ask log <last
    exit 3
fi
[ -n "${_CONDOR_MACHINE_AD:-}${SLURM_JOB_ID:-}" ] && slots=
[ "$chosen" = "$home/runtime/python" ] && export FARM_PYTHON="$chosen"
"$chosen" -c "$boot" "$home/runtime" "$home/ticket" "pilot=$pilot" "home=$home" \
    "group=$group" "slots=$slots" "walltime=$walltime" </dev/null &
wait "$!"
leave "$?"
