# Goes around test.sh, to catch a process that outlives it and writes the reward. Only if one does is there a wait.
list_processes() { processes=(/proc/[0-9]*); }

watch_reward() {
    local status=$? before=" ${processes[*]} " process rewards=(/logs/verifier/reward.{txt,json})
    list_processes
    for process in "${processes[@]}"; do
        [[ $before == *" $process "* ]] && continue
        touch -c -t 200001010000 "${rewards[@]}"
        sleep 0.3
        [[ $(find "${rewards[@]}" -mmin -1 2>/dev/null) ]] && printf '\n[the reward changed after test.sh ended]\n'
        break
    done
    return $status
}
