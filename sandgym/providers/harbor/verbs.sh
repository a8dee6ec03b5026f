# What the `harbor` provider runs in a sandbox. Harbor has no persistent shell, so each call resends these functions.
# They need bash 4, coreutils and tar. A reply is lines of "$marker NAME VALUE", and bytes travel as base64.

say() { echo "$marker $*"; }

pids() { local all=(/proc/[0-9]*); echo "${all[@]#/proc/}"; }

# Set `up` to the parent of process $1, or to nothing if that process has gone.
parent() {
    local stat=
    read -r -d '' stat <"/proc/$1/stat"
    stat=${stat##*) ? }
    up=${stat%% *}
}

# Kill each process that is not among $@, and is an orphan or was started by us or by the daemon that started us.
# Unlike the supervisor's kill_new, this does not run as process 1, so it must find and spare its own ancestors.
kill_new() {
    local known=" 0 $* " roots=" 0 1 $BASHPID " up=$$ path victims=()
    while parent $up; ((up > 1)); do
        if [[ $known == *" $up "* ]]; then roots+="$up "; else known+="$up "; fi
    done
    known+="$$$roots"
    kill -STOP -1 # so that nothing escapes by forking
    for path in /proc/[0-9]*; do
        up=${path#/proc/}
        [[ $known == *" $up "* ]] && continue
        while [[ $up && $known != *" $up "* ]]; do parent $up; done
        [[ $up && $roots == *" $up "* ]] && victims+=("${path#/proc/}")
    done
    kill -KILL "${victims[@]}"
    kill -CONT -1
}

# $1 names the host's process namespace, where kill_new must never run. $2 is the working directory, if the task has one.
boot() {
    if [[ $1 == "$(</proc/sys/kernel/random/boot_id)$(readlink /proc/self/ns/pid)" ]]; then
        echo "this environment shares the host's processes, and so is no sandbox"
        return 1
    fi
    mkdir -p -m 777 /logs/{agent,artifacts,verifier} && mkdir -p -- "${2:-.}" && cd -- "${2:-.}" || return
    say folder "$(printf %s "$PWD" | base64 -w0)"
}

# Hand the sandbox from the agent to a grader or back. The processes in $@ survive.
change_role() {
    kill_new "$@"
    rm -rf /tests /logs/verifier && mkdir -p -m 777 /logs/verifier
}

# Extract the tar archive that command $1 prints into folder $2.
put() { [[ -d $2 ]] || mkdir -p -- "$2" && eval "$1" | tar -xpf - -C "$2"; }

# Send the first $2 bytes of file $1. Status 44 says that there is no such regular file.
get() {
    [[ -f $1 ]] || return 44
    local data
    data=$(set -o pipefail; head -c "$2" -- "$1" | base64 -w0) && say data "$data"
}

# A command's shell restores the variables, functions and folder that the last one saved.
# It saves by renaming, since a timeout can kill it half-way through.
shell='
__state=$1 __start=$2 __command=$(cat) __own=" $(compgen -v | tr "\n" " ") FUNCNAME "
set --
exec </dev/null
__save() {
    builtin set +eux
    builtin declare -px
    for __name in $(builtin compgen -v); do
        [[ $__name == @(__|BASH_)* || $__own == *" $__name "* ]] || builtin declare -p "$__name"
    done
    builtin declare -f
    builtin umask -p
    builtin printf "cd -- %q\n" "$PWD"
}
{ if [[ -s $__state ]]; then unset $(compgen -e); . "$__state"; else eval "$__start"; fi; } 2>/dev/null
trap "{ __save >|\"\$__state~\" && command -p mv -f \"\$__state~\" \"\$__state\"; } 2>/dev/null" EXIT
builtin eval -- "$__command"'

# A background job may hold the output open for ever. On SIGUSR1, the rest of it is thrown away.
relay() {
    trap 'kill $!' USR1
    cat <&0 &
    wait
    exec cat >/dev/null
}

# Run the command with the arguments of `run`, kill it at its timeout, and report its exit status.
supervise() {
    local before=$(pids) relay status
    exec 3> >(relay 5>&-)
    relay=$!
    exec 4< <(set -m; eval "$1" | "$BASH" -O extglob -c "$shell" bash "$2" "$3" >&3 2>&3 3>&- 5>&-; echo $?) 3>&-
    read -r ${4:+-t "$4"} status <&4 || (($? < 128)) || { kill_new $before $relay; status=124; say late 1 >&5; }
    for _ in {1..30}; do kill -0 $relay && sleep 0.01 || break; done
    kill -USR1 $relay
    say exit "${status:-137}" >&5
}

# Run the command that $1 prints, and send the first and last $5 bytes of its output.
# $2 is the file with the shell's state, $3 sets up a shell that has none yet, and $4 is the timeout or empty.
run() {
    exec 5>&1
    {
        head=$(head -c "$5" | base64 -w0)
        tail=$(LC_ALL=C dd bs=64k 2>&5 | tail -c "$5" | base64 -w0)
    } < <(supervise "$@")
    say head "$head"
    say tail "$tail"
}

# A stream is a folder, with a named pipe to its script and a file of all that the script has printed.
# Start script $2 in folder $1.
open_stream() {
    mkdir -m 700 "$1" && mkfifo "$1/in" && : >"$1/out" || return
    set -m
    "$BASH" -c "$2" <>"$1/in" >"$1/out" 2>/dev/null &
    say pid $!
}

# Wait up to 20 s for the stream in folder $1, whose script is process $2, to have more than $3 bytes. Send the new ones.
read_stream() {
    local stat
    for _ in {1..400}; do
        stat=
        read -r stat <"/proc/$2/stat"
        (($(wc -c <"$1/out") > $3)) && break
        [[ ${stat##*) } == [^Z]* ]] || { say ended 1; return; }
        sleep 0.05
    done 2>/dev/null
    say data "$(tail -c "+$(($3 + 1))" "$1/out" | head -c 1048576 | base64 -w0)"
}

# Send what command $2 prints to the stream in folder $1. If its script has ended, nothing would ever open the pipe.
write_stream() {
    exec 3<>"$1/in" 4>"$1/in" 3<&-
    eval "$2" >&4
    return 0
}

close_stream() {
    kill -KILL -- "-$2"
    rm -rf "$1"
}
