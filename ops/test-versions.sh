#!/bin/sh
# Runs the tests on each supported Python, with the newest and the oldest dependencies that are allowed.
# Usage: make test-versions [ARGS="PYTEST ARGUMENTS"] [PYTHONS="3.11 3.12"] [RESOLUTIONS=highest]
set -u
cd "$(dirname "$0")/.."
uv=${UV:-uv} folder=$PWD/.venv-versions summary= status=0
[ $# -gt 0 ] || set -- -n 5 --dist worksteal

# Prints the path of a Python: one that is installed, or else conda-forge's.
find_python() {
    "$uv" python find --system --no-project --no-python-downloads "$1" 2>/dev/null && return
    prefix=$folder/python$1
    [ -x "$prefix/bin/python" ] || micromamba create -qy -p "$prefix" -c conda-forge "python=$1" >&2 || {
        echo "Put python$1 or micromamba on PATH, or leave $1 out of PYTHONS." >&2
        return 1
    }
    echo "$prefix/bin/python"
}

# Each install is a new one, or what was newest last time would stay. Old releases of the libraries
# with C code do not compile for newer Pythons, so the oldest that counts is one with a wheel.
install() {
    python=$(find_python "$1") &&
        "$uv" venv -q --clear --seed --python "$python" "$3" &&
        "$uv" pip install -q --python "$3" --resolution "$2" -r pyproject.toml --extra dev -e . \
            --only-binary pyyaml,setproctitle,httptools,uvloop &&
        "$uv" pip install -q --python "$3" --no-deps -r tests/no-deps.txt
}

for version in ${PYTHONS:-3.11 3.12 3.13 3.14}; do
    for resolution in ${RESOLUTIONS:-highest lowest-direct}; do
        echo "== Python $version, $resolution"
        venv=$folder/$version-$resolution outcome=passed
        if ! install "$version" "$resolution" "$venv"; then
            outcome="could not be installed" status=1
        elif ! PATH=$venv/bin:$PATH env -u PYTHONDONTWRITEBYTECODE pytest -q "$@"; then
            outcome=failed status=1
        fi
        summary="${summary}Python $version, $resolution: $outcome\n"
    done
done
printf %b "$summary"
exit $status
