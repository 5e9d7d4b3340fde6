#!/usr/bin/env bash
# Builds the sdist, and the wheel from that. Then installs the wheel outside the checkout, and uses it there.
# Usage: install.sh PYTHON [all], where PYTHON has the dev extra. Without `all`, it installs only the core.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
extra=${2:-}
checkout=$(realpath "$(dirname "$0")/../..")
folder=$(mktemp --directory)
trap 'rm -rf "$folder"' EXIT
export MLFLOW_DISABLE_TELEMETRY=true WANDB_ERROR_REPORTING=false
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
cd "$folder"

"$python" -m build --no-isolation --outdir dist "$checkout"
"$python" -m venv --without-pip venv
pip=("$python" -m pip --python venv/bin/python --disable-pip-version-check)
wheels=(dist/*.whl)
# Compiling all of PyTorch to bytecode would take longer than the rest together.
"${pip[@]}" install --quiet --no-compile --constraint "$checkout/constraints.txt" "${wheels[0]}${extra:+[$extra]}"
"${pip[@]}" check
venv/bin/canter --version
venv/bin/python "$checkout/tests/packaging/smoke.py" ${extra:+"$extra"}
