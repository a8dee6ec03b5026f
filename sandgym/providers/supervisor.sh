# Process 1 of a sandbox, which no signal from inside can kill. It needs bash 4, and head and tar for files.
#
# A request on stdin is four NUL-ended fields: verb, marker and two arguments. A reply is its output, the marker and
# three digits of exit status. Commands answer on stdout and file transfers on stderr, where the output of
# background jobs cannot mix in. When stdin closes, the sandbox ends.
#
# Descriptors: 3 command output, 4 file replies, 5 and 6 to and from the agent's shell.

workdir=$1
exec 3>&1 4>&2 2>/dev/null
set -m # the agent's shell gets a process group of its own, and default signal handling
trap : HUP INT QUIT ILL TRAP ABRT BUS FPE USR1 SEGV USR2 PIPE ALRM TERM XCPU XFSZ VTALRM SYS # bash would catch these and exit
cd -- "$workdir"

# The shell saves its state after each command, so that its successor can go on after an exit or a timeout.
# Its descriptors: 7 command output, 8 exit status.
prelude='
echo 1000 >/proc/self/oom_score_adj
[ -s /dev/shm/.shell ] && { unset $(compgen -e); . /dev/shm/.shell; }
__save() { { builtin declare -px; builtin declare -f; builtin umask -p; builtin printf "cd -- %q\n" "$PWD"; } >|/dev/shm/.shell; }
__done() { __save; builtin printf "..%d\n" "$1" >&8; }
trap __save EXIT'

start_shell() {
    coproc { exec -a bash "$BASH" --noprofile --norc -s 7>&3 8>&1 >/dev/null 3>&- 4>&- 5>&- 6<&-; }
    shell=$COPROC_PID
    exec 5>&"${COPROC[1]}" 6<&"${COPROC[0]}"
    printf '%s\n' "$prelude" >&5
}

# True if process $1 came from the running command, and not from a job that an earlier one left.
is_new() {
    local pid=$1 stat
    while [[ " ${before[*]} " != *" /proc/$pid "* ]]; do
        stat=
        read -r -d '' stat <"/proc/$pid/stat"
        stat=${stat##*) ? }
        pid=${stat%% *}
        [[ $pid ]] || return
    done
    [[ $pid != "$1" && ($pid == 1 || $pid == "$shell") ]]
}

# Builtins only, and with everything stopped meanwhile, so that it also works against a fork bomb.
kill_command() {
    local path doomed=("$shell")
    kill -STOP -1
    for path in /proc/[0-9]*; do
        is_new "${path#/proc/}" && doomed+=("${path#/proc/}")
    done
    kill -KILL "${doomed[@]}"
    kill -CONT -1
    while kill -0 "$shell"; do wait "$shell"; done
}

run() {
    local dot status
    kill -0 "$shell" || start_shell
    before=(/proc/[0-9]*)
    printf 'builtin eval -- %q </dev/null >&7 2>&7 7>&- 8>&-\n__done $?\n' "$1" >&5
    while :; do
        # A read that times out can lose the byte that it was reading: hence the two dots before the status.
        if read -r -N 1 -t 0.05 dot <&6; then
            read -r -t 1 status <&6
            return "${status##*.}"
        elif ! kill -0 "$shell"; then
            wait "$shell"
            return
        elif read -t 0; then # a request to stop, or the owner has gone
            kill_command
            return 124
        fi
    done
}

put() {
    head -c "$2" | {
        { [[ -d $1 ]] || mkdir -p -- "$1"; } && tar -xpf - -C "$1" || { cat >/dev/null; false; }
    } >&4 2>&4
    # Bytes that head left unread would be taken for requests.
    local status=("${PIPESTATUS[@]}")
    ((status[0] == 0 || status[1] == 0)) || exit
    return "${status[1]}"
}

get() {
    [[ -f $1 ]] || return 44
    head -c "$2" -- "$1" >&4
}

while IFS= read -r -d '' verb && IFS= read -r -d '' marker && IFS= read -r -d '' first && IFS= read -r -d '' second; do
    case $verb in
    run) run "$first"; printf '%s%03d' "$marker" $? >&3 ;;
    put | get) "$verb" "$first" "$second"; printf '%s%03d' "$marker" $? >&4 ;;
    ping) printf '%s000' "$marker" >&4 ;;
    esac
done
