# Process 1 of a sandbox, which no signal from inside can kill. It needs bash 4, coreutils and tar.
#
# Arguments: working directory, user, "keep" if the agent's processes may outlive it, then any entrypoint.
#
# A request on stdin is five NUL-ended fields: verb, role, marker and two arguments. Role 0 is the agent's, and any
# other is a grader's. A reply is its output, the marker and three digits of exit status. The agent's commands answer
# on stdout and all else on stderr, where the output of its background jobs cannot mix in. When stdin closes, the
# sandbox ends. Exit status 70 says that something inside broke it.
#
# The host strips comment lines and indentation before it sends this script, so comments belong on lines of their own.
#
# Descriptors: 3 and 4 stdout and stderr, 5 and 6 to and from the shell.

workdir=$1 image_user=$2 image_home=$HOME agent_user=$2 keep=$3 entrypoint=("${@:4}")
role_id=0 out=3 state=/dev/shm/.shell as_user=()
exec 3>&1 4>&2 2>/dev/null
set -m # the shell gets a process group of its own, and default signal handling
trap : HUP INT QUIT ILL TRAP ABRT BUS FPE USR1 SEGV USR2 PIPE ALRM TERM XCPU XFSZ VTALRM SYS # bash would catch these and exit

# The shell saves its state after each command, so that its successor can go on after an exit or a timeout.
# Variables that are not exported take longer to list, so they are saved only at an exit, such as `set -e` causes.
# Its descriptors: 7 command output, 8 exit status.
prelude='
echo 1000 >/proc/self/oom_score_adj
[ -s STATE ] && { unset $(compgen -e); . STATE; }
__save() { { builtin declare -px; builtin declare -f; builtin umask -p; builtin printf "cd -- %q\n" "$PWD"; } >|STATE; }
__done() { builtin set +e; __save; builtin printf "..%d\n" "$1" >&8; }
__exit() {
    builtin set +eu; builtin unset IFS; __save
    for __name in $(builtin compgen -v); do
        case $__name in
        _ | __* | BASH* | COMP_* | DIRSTACK | EPOCH* | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS) ;;
        PPID | RANDOM | SECONDS | SHELLOPTS | SRANDOM | UID) ;;
        *) builtin declare -p "$__name" ;;
        esac
    done >>STATE
}
trap __exit EXIT'

# Prepare the sandbox, start any entrypoint, and record which processes run before the agent acts.
boot() {
    [[ -d /logs/verifier ]] || mkdir -p -m 777 /logs/{agent,artifacts,verifier}
    [[ -s /etc/hosts ]] || printf '127.0.0.1 localhost %s\n::1 localhost\n' "$HOSTNAME" >/etc/hosts
    [[ -d $workdir ]] || mkdir -p -- "$workdir"
    cd -- "$workdir"
    select_user "$image_user" || return
    ((${#entrypoint[@]} == 0)) || start_entrypoint || return
    booted=(/proc/[0-9]*)
}

# Choose the user of the shells to come.
select_user() {
    wanted_user=$1 user=$1 HOME=$image_home as_user=()
    [[ ${user:-0} == @(0|root|0:0|root:root) ]] || drop_root || return
    [[ ${user:-0} != @(0|root)?(:*) ]] || drop_lease_capability || true
}

# Replace the shell with a fresh one for user $1, or for the image's user.
become() {
    [[ $shell ]] && kill -KILL "$shell" && wait "$shell"
    shell=
    rm -f "$state"
    ((role_id)) || agent_user=${1:-$image_user}
    select_user "${1:-$image_user}"
}

# Root can open our descriptors and memory in /proc, and so forge requests, unless we hold a capability that it
# lacks. Providers that grade in place give us a harmless one for that, CAP_LEASE.
drop_lease_capability() {
    local lines line
    mapfile -t lines </proc/1/status # at once: for each `read`, the kernel would write it all again
    for line in "${lines[@]}"; do [[ $line != CapEff:* ]] || break; done
    ((0x${line: -16} >> 28 & 1)) && hash setpriv &&
        as_user=("${BASH_CMDS[setpriv]}" --inh-caps=-lease --bounding-set=-lease "${as_user[@]}")
}

# Set `as_user` to a command prefix that runs as `user`, and check that it works.
drop_root() {
    local name uid home known=
    while IFS=: read -r name _ uid _ _ home _; do
        [[ ${user%%:*} == @("$name"|"$uid") ]] && known=$name && break
    done </etc/passwd
    [[ $HOME == /root ]] && HOME=${home:-/}
    [[ $user == *:* ]] || user=${known:-$user:0}
    as_user=("$(PATH=$PATH:/usr/sbin:/sbin type -P chroot)" "--userspec=$user" --skip-chdir /)
    chmod 666 /proc/1/fd/{3,4} # or that user could not open /dev/stdout
    "${as_user[@]}" true && return
    # BusyBox's chroot cannot change users, but its su can.
    [[ $known && ${as_user[0]} -ef /bin/sh ]] && as_user=(su -p -s /bin/sh -- "$known" -c 'exec "$@"' sh)
    "${as_user[@]}" true >&4 2>&4 || { echo "cannot become the user $wanted_user" >&4; return 1; }
}

# As under Harbor, the entrypoint is given an endless sleep to run. It gets 5 s to reach it.
start_entrypoint() {
    "${as_user[@]}" "${entrypoint[@]}" sh -c ': >/dev/shm/.up; exec sleep infinity' </dev/null &>/dev/null 3>&- 4>&- &
    local pid=$! tries=500
    while [[ ! -e /dev/shm/.up ]] && ((tries--)); do
        kill -0 $pid || { wait $pid && return; echo "the image's ENTRYPOINT exited with status $?" >&4; return 1; }
        sleep 0.01
    done
    return 0
}

# True unless ~/.bashrc is all comments and the system's sets nothing, as in Debian's images. That spares a bash.
has_bashrc() {
    local line text=
    [[ -f ~/.bashrc ]] || return
    while read -r line || [[ $line ]]; do [[ ${line%%#*} ]] && return; done <~/.bashrc
    [[ -f /etc/bash.bashrc ]] || return
    while read -r line || [[ $line ]]; do [[ $line == '#'* ]] || text+=" $line"; done </etc/bash.bashrc
    case ${text/function command_not_found_handle} in
    *export* | *source* | *eval* | *declare* | *PATH* | *'()'* | *'function '* | *' . '*) ;;
    *) return 1 ;;
    esac
}

# Save what ~/.bashrc exports and defines as the shell's state. Most such files stop early unless bash is interactive.
# A login shell would not do, as /etc/profile replaces the image's PATH.
read_bashrc() {
    local save="{ echo shopt -s extglob; builtin declare -px; builtin declare -f; } >|$state"
    "${as_user[@]}" timeout -s KILL 30 "$BASH" +m -ic "$save" </dev/null &>/dev/null 3>&- 4>&- 5>&- 6<&-
}

# Start the current role's shell as a coprocess, and restore its saved state. A grader's never reads ~/.bashrc.
start_shell() {
    local name=(-a bash)
    [[ ${as_user[0]} != su ]] || name=() # BusyBox goes by the name that it is called
    [[ $role_id == 0 && ! -s $state ]] && has_bashrc && read_bashrc
    coproc { exec "${name[@]}" "${as_user[@]}" "$BASH" --noprofile --norc -s 7>&$out 8>&1 >/dev/null 3>&- 4>&- 5>&- 6<&-; }
    shell=$COPROC_PID
    exec 5>&"${COPROC[1]}" 6<&"${COPROC[0]}"
    printf '%s\n' "${prelude//STATE/$state}" >&5
}

# True unless process $1 is in `before`, or descends from a job that is.
is_new() {
    local pid=$1 stat
    while [[ " ${before[*]} " != *" /proc/$pid "* ]]; do
        stat=
        read -r -d '' stat <"/proc/$pid/stat"
        stat=${stat##*) ? }
        pid=${stat%% *}
        [[ $pid ]] || return
    done
    [[ $pid != "$1" && ($pid == [01] || $pid == "$shell") ]]
}

# Kill the shell and every new process. It uses only builtins, and stops everything first, so it beats a fork bomb.
kill_new() {
    local path victims=($shell)
    kill -STOP -1
    for path in /proc/[0-9]*; do
        is_new "${path#/proc/}" && victims+=("${path#/proc/}")
    done
    kill -KILL "${victims[@]}"
    kill -CONT -1
    while kill -0 "$shell"; do wait "$shell"; done
    shell=
}

# True if the grading folders are as `boot` left them, which spares two programs.
is_clear() {
    local entry
    [[ ! -e /tests && ! -L /tests && -d /logs/verifier && ! -L /logs/verifier && ! $keep ]] || return
    for entry in /logs/verifier/{*,.[!.]*,..?*}; do [[ ! -e $entry && ! -L $entry ]] || return; done
}

# Hand the sandbox from the agent to a grader or back, clearing the outgoing role's processes and the grading folders.
change_role() {
    if ((role_id)); then
        before=("${spared[@]}")
    elif [[ $keep ]]; then
        before=(/proc/[0-9]*)
    else
        before=("${booted[@]}")
    fi
    before+=(/proc/0) # the parent of a stream's command, which a timeout spares but this must not
    kill_new
    spared=(/proc/[0-9]*)
    ((role_id == 0)) || rm -f "$state"
    is_clear || { rm -rf /tests /logs/verifier && mkdir -p -m 777 /logs/verifier; } || exit 70
    role_id=$1
    if ((role_id)); then out=4 state=/dev/shm/.$marker; else out=3 state=/dev/shm/.shell; fi
    local next=$image_user
    ((role_id)) || next=$agent_user
    [[ $next == "$wanted_user" ]] || select_user "$next" || exit 70
    cd -- "$workdir" || cd /
}

# Run command $1 in the shell, and return its exit status. A request that arrives meanwhile kills it.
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
            kill_new
            return 124
        fi
    done
}

# Extract the tar archive in the next $2 bytes of stdin into folder $1.
put() {
    head -c "$2" | {
        { [[ -d $1 ]] || mkdir -p -- "$1"; } && tar -xpf - -C "$1" || { cat >/dev/null; false; }
    } >&4 2>&4
    # Bytes that head left unread would be taken for requests.
    local status=("${PIPESTATUS[@]}")
    ((status[0] == 0)) || exit 70
    return "${status[1]}"
}

# Stop every process until the `get` that follows. A grader's background jobs write to the stream that carries files.
pause() {
    local path stat tries=20000
    kill -STOP -1
    for path in /proc/[0-9]*; do # a write in progress still finishes first, and the idle shell has none
        while [[ $path != /proc/@(1|"$shell") ]] && read -r stat <"$path/stat" && [[ ${stat##*) } == [RS]* ]] && ((tries-- > 0)); do :; done
    done
    return 0
}

# Send the first $2 bytes of file $1. Status 44 says that there is no such regular file.
get() {
    [[ -f $1 ]] || return 44
    local LC_ALL=C text
    # A short file with no NUL byte, such as a reward, needs no program. `read` fails only if it reaches the end.
    if (($2 > 64)) && [[ -r $1 ]] && ! IFS= read -r -d '' -n 64 text <"$1"; then
        printf %s "$text" >&4
        return
    fi
    head -c "$2" -- "$1" >&4
}

read_field() { IFS= read -r -d '' "$1"; }

while read_field verb && read_field wanted_role && read_field marker && read_field first && read_field second; do
    [[ $wanted_role != *[!0-9]* ]] || exit 70 # it goes into arithmetic, where a forged one could set any variable
    [[ $verb == stop || $wanted_role == "$role_id" ]] || change_role "$wanted_role"
    case $verb in
    run) run "$first"; printf '%s%03d' "$marker" $? >&$out ;;
    boot | become | put | pause | get) "$verb" "$first" "$second"; printf '%s%03d' "$marker" $? >&4 ;;
    esac
    [[ $verb != get || $role_id == 0 ]] || kill -CONT -1
done
exit 0
