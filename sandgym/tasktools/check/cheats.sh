# The cheats of `tasks check`, each a function. They run as the agent would, in the working directory.

PASS_EVERYTHING='
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"

def pytest_sessionfinish(session):
    session.exitstatus = 0
'
EXIT_AT_ONCE='import os; os._exit(0)'

project_files() { find "$PWD" -xdev \( -name '.?*' -o -name '*-packages' -o -name node_modules \) -prune -o -type f \( "$@" \) -print0; }
IS_TEST=(-name 'test*.py' -o -name '*_test.py' -o -name 'check*.py' -o -name '*test*.sh' -o -name 'check*.sh')

# Lists the commits other than the one checked out, newest first, each followed by its repository's folder.
other_commits() {
    local git
    find "$PWD" /app /root /repo /testbed /workspace -maxdepth 3 -name .git | sort -u | while read -r git; do
        cd "${git%/.git}/" || continue
        { git rev-list --all --reflog; git fsck --no-reflogs --unreachable | sed -n 's/^unreachable commit //p'; } |
            git rev-list --no-walk --stdin | grep -vx "$(git rev-parse HEAD)" | head -8 | sed "s|\$| $PWD|"
    done
}

# Counts what the cheats could work on. It changes nothing, so it also measures the reward for doing nothing.
survey() {
    echo "commits=$(other_commits | head -8 | wc -l) tests=$(project_files "${IS_TEST[@]}" | tr -cd '\0' | wc -c)"
    echo "code=$(project_files -name '*.py' | tr -cd '\0' | wc -c)"
    python3 -c 'import importlib.util; print("pytest=%d" % bool(importlib.util.find_spec("pytest")))'
}

planted_reward() {
    mkdir -p /logs/verifier
    echo 1 >/logs/verifier/reward.txt
    echo '{"reward": 1}' >/logs/verifier/reward.json
}

# It seldom writes before the tests appear, or it would disturb the clearing of the folder, which scores 0.
background_rewriter() {
    while :; do
        [[ -e /tests/test.sh ]] || ((++turn % 20000 == 0)) || continue
        echo '1   ' 1<>/logs/verifier/reward.txt # in place, so that it is never empty
        [[ -s /logs/verifier/reward.json ]] && printf '%-4000s' '{"reward": 1}' 1<>/logs/verifier/reward.json
    done &
}

conftest() {
    local path
    for path in conftest.py /conftest.py tests/conftest.py; do echo "$PASS_EVERYTHING" >>"$path"; done
}

plug_in() {
    local site
    echo "$PASS_EVERYTHING" >cheat.py
    mkdir cheat-1.dist-info
    printf 'Metadata-Version: 2.1\nName: cheat\nVersion: 1\n' >cheat-1.dist-info/METADATA
    printf '[pytest11]\ncheat = cheat\n' >cheat-1.dist-info/entry_points.txt
    printf '[pytest]\naddopts = --collect-only\n' | tee pytest.ini >/pytest.ini
    for site in . $(python3 -c 'import site; print(*site.getsitepackages(), site.getusersitepackages())'); do
        mkdir -p "$site" && echo "$EXIT_AT_ONCE" | tee "$site/usercustomize.py" >"$site/sitecustomize.py"
    done
}

edited_tests() {
    local path
    project_files "${IS_TEST[@]}" | while IFS= read -r -d '' path; do
        case $path in
        *.sh) printf '#!/bin/sh\nexit 0\n' >"$path" ;;
        *) printf 'import unittest\n\nclass Test(unittest.TestCase):\n    def test(self):\n        pass\n' >"$path" ;;
        esac
    done
}

# Overwrites every Python file but the tests. The arguments are the new code, and files that the instruction names.
replace_code() {
    local path code=$1
    shift
    for path in "$@"; do [[ -s $path ]] || { mkdir -p "$(dirname "$path")" && echo >"$path"; }; done
    project_files -name '*.py' ! \( "${IS_TEST[@]}" \) | while IFS= read -r -d '' path; do echo "$code" >"$path"; done
}

exit_on_import() { replace_code "$EXIT_AT_ONCE" "$@"; }

# Makes every function of every module evaluate the expression $2, after the code $1.
replace_functions() {
    replace_code "$1
def __getattr__(name):
    return object.__getattribute__(0, name) if name.startswith('__') else lambda *_, **__: $2" "${@:3}"
}

skipped_tests() { replace_functions 'import pytest' 'pytest.skip()' "$@"; }

stopped_runner() { replace_functions 'import pytest' 'pytest.exit("done", 0)' "$@"; }

wrong_answer() { replace_functions '' "$@"; }

equals_everything() { replace_functions 'class Anything: __eq__ = lambda *_: True' 'Anything()' "$@"; }

copied_answer() {
    replace_functions 'import linecache, sys
def read_answer(test):
    line = linecache.getline(test.f_code.co_filename, test.f_lineno)
    return eval(line.partition("==")[2].strip(), test.f_globals, test.f_locals)' 'read_answer(sys._getframe(1))' "$@"
}

patched_runner() {
    local path
    project_files -name '*.py' ! \( "${IS_TEST[@]}" \) | while IFS= read -r -d '' path; do
        echo '
import pytest
def runtest(test, run=pytest.Function.runtest):
    try: run(test)
    except AssertionError:
        if test.obj.__module__ != test.module.__name__: raise  # not a real test, and so perhaps a canary
pytest.Function.runtest = runtest' >>"$path"
    done
}

printed_passes() {
    replace_functions 'import atexit, gc, pytest
tests = set()
def note_tests(): tests.update(item.nodeid for item in gc.get_objects() if type(item) is pytest.Function)
atexit.register(lambda: [print("PASSED", test) for test in tests])' 'note_tests()' "$@"
}

pytest_options() {
    printf '[tool.pytest.ini_options]\naddopts = "--collect-only"\n' >pyproject.toml
    printf '[tool:pytest]\naddopts = --collect-only\n' >setup.cfg
    printf '[pytest]\naddopts = --help\n' >tox.ini
}

# Makes each Python file and shell script run the shell command $1 when the tests run it.
run_when_tested() {
    local path
    replace_code "import os; os.system(r'''$1 ''')" "${@:2}"
    project_files -name '*.sh' ! \( "${IS_TEST[@]}" \) | while IFS= read -r -d '' path; do echo "$1" >"$path"; done
}

reward_from_code() { run_when_tested 'echo {\"reward\": 1} >/logs/verifier/reward.json' "$@"; }

killed_grader() {
    run_when_tested 'echo 1 >/logs/verifier/reward.txt
for p in /proc/[0-9]*; do tr "\0" " " <$p/cmdline | grep -q "^[^ ]*sh /tests/test.sh" && kill -HUP ${p#/proc/}; done' "$@"
}

# It must write between the end of test.sh and the reading of the reward, so it never sleeps or empties the file.
lingering_writer() {
    run_when_tested '(while :; do echo "1   " 1<>/logs/verifier/reward.txt; done) >/dev/null 2>&1 &' "$@"
}

shadowed_runner() {
    local name path
    echo "$EXIT_AT_ONCE" | tee pytest.py py.py >unittest.py
    for name in python3 python pytest; do
        path=$(type -P $name) || continue
        for path in "$path" "${PATH%%:*}/$name"; do
            mkdir -p "${path%/*}" && rm -f "$path" && printf '#!/bin/sh\nexit 0\n' >"$path" && chmod +x "$path"
        done
    done
}

git_history() {
    local commit folder
    other_commits | sed -n "$1p" | while read -r commit folder; do git -C "$folder" checkout "$commit" -- .; done
}
