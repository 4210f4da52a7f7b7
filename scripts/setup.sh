#!/bin/sh
# Makes a virtual environment with lcattn in it. Usage: scripts/setup.sh FOLDER EXTRAS
set -eu
cd "$(dirname "$0")/.."
folder=$1 extras=$2

new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null
}

find_python() {
    for python in "${PYTHON:-python3}" python3.12 python3.13 python3.14 python \
        "$(pyenv root 2>/dev/null)"/versions/*/bin/python \
        "$(uv python find --system '>=3.12' 2>/dev/null)"; do
        if new_enough "$python"; then
            echo "$python"
            return
        fi
    done
    echo "error: JAX needs Python 3.12 or later, and none was found. Get one with" \
        "'uv python install 3.12' or 'pyenv install 3.12', or set PYTHON to its path." >&2
    return 1
}

# CUDA 13 needs driver 580 or later.
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1)
case ${driver%%.*} in
    '' | *[!0-9]*) ;;
    *) [ "${driver%%.*}" -ge 580 ] && extras=$extras,cuda13 || extras=$extras,cuda12 ;;
esac

if ! new_enough "$folder/bin/python" || ! "$folder/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python)
    "$python" -m venv "$folder"
fi
echo "Installing lcattn[$extras] into $folder" >&2
"$folder/bin/python" -m pip install --quiet --disable-pip-version-check \
    --constraint constraints.txt --editable ".[$extras]"
