# Lists the files through which Python or pytest could be steered, as NUL-ended lines of: kind, digest, path.
# It runs in a subshell, in the working directory. A file that cannot be written gets no digest, which saves time.
shopt -s nullglob dotglob
list() {
    local digest=-
    [[ -f $2 ]] || return 0
    [[ -w $2 && $1 != module ]] && digest=$(sha256sum <"$2")
    printf '%s %s %s\0' "$1" "${digest%% *}" "$2"
}

while IFS= read -r -d '' path; do
    case $path in
    */entry_points.txt) grep -q pytest11 "$path" && list hook "$path" ;;
    */pyproject.toml | */setup.cfg | */tox.ini) list config "$path" ;;
    *) list hook "$path" ;;
    esac
done < <(find "$PWD" -xdev \( -name .git -o -name node_modules -o -name site-packages -o -name dist-packages \) -prune -o \
    \( -name conftest.py -o -name pytest.ini -o -name .pytest.ini -o -name pytest.toml -o -name .pytest.toml \
    -o -name sitecustomize.py -o -name usercustomize.py -o -name entry_points.txt \
    -o -name pyproject.toml -o -name setup.cfg -o -name tox.ini \) -print0)

# Above /tests, and where Python looks as it starts.
for path in /{conftest.py,pytest.ini,.pytest.ini,pytest.toml,.pytest.toml,tox.ini,setup.cfg,pyproject.toml} \
    {/usr,/usr/local,/opt/*,/root/.local,/home/*/.local}/lib/python3*/{,site-packages/,dist-packages/}{site,user}customize.py; do
    list hook "$path"
done
for path in "$PWD"/*.{py,pyc,so} "$PWD"/*/__init__.*; do list module "$path"; done
while IFS= read -r path; do list tool "$path"; done < <(type -aP python python3 pytest)
printf end
