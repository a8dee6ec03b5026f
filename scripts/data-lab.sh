#!/usr/bin/env bash
# Usage: data-lab.sh FOLDER
# Makes the environment of `make test-data`: sandgym's own plus the data sets' packages, real rows, a base image with
# git, and the source and dependencies of four real instances. None of it is part of this repository.
set -euo pipefail
cd "$(dirname "$0")/.."
lab=$1
pip=(.venv/bin/pip --quiet)
site_packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

[ -x "$lab/bin/pip" ] || .venv/bin/python -m venv "$lab"
echo "import site; site.addsitedir('$(site_packages .venv)')" >"$(site_packages "$lab")/base.pth"
"$lab/bin/pip" install --quiet --no-compile --constraint constraints.txt \
    swebench==4.1.0 swesmith==0.0.9 datasets==5.2.0 reasoning-gym==0.1.25

if [ ! -d "$lab/rows" ]; then
    "${pip[@]}" download --no-deps --only-binary :all: --python-version 3.13.14 --dest "$lab/wheel" nemo-gym==0.7.0
    .venv/bin/python -m zipfile --extract "$lab"/wheel/*.whl "$lab/wheel/files"
    mv "$lab/wheel/files" "$lab/rows"
fi

if [ ! -f "$lab/base.tar" ]; then
    command -v mmdebstrap >/dev/null || scripts/docker-lab.sh true
    mmdebstrap --quiet --variant=apt --include=bash,git,patch,python3,python-is-python3 bookworm "$lab/partial.tar"
    mv "$lab/partial.tar" "$lab/base.tar"
fi

# Arguments: a project's name and version, and what its tests need. The base image has Python 3.11.
add_project() {
    local folder=$lab/projects/$1
    [ ! -f "$folder/ready" ] || return 0
    rm -rf "$folder"
    mkdir -p "$folder/source"
    "${pip[@]}" download --no-deps --no-binary "$1" --dest "$folder" "$1==$2"
    tar --extract --no-same-owner --file "$folder"/*.tar.gz --strip-components=1 --directory "$folder/source"
    rm "$folder"/*.tar.gz
    "${pip[@]}" install --only-binary :all: --python-version 3.11 --no-warn-conflicts --target "$folder/packages" \
        pytest==7.4.4 setuptools==70.0.0 "${@:3}"
    touch "$folder/ready"
}
add_project pipdeptree 2.12.0 pytest-mock==3.11.1 pip==23.2.1
add_project moto 5.0.2 boto3==1.34.45 botocore==1.34.45 py-partiql-parser==0.5.1 cryptography==42.0.5 jinja2==3.1.3 \
    requests==2.31.0 responses==0.25.0 werkzeug==3.0.1 xmltodict==0.13.0 docker==7.0.0
add_project django 2.2 pytz==2024.1 sqlparse==0.4.4
add_project sympy 1.7.1 mpmath==1.2.1
