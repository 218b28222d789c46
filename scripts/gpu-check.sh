#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: the self-check, the GPU tests, and the benchmark's GPU case.
#
#   scripts/gpu-check.sh [12|13] [flags of `python -m benchmarks`]
set -euo pipefail
cd "$(dirname "$0")/.."

major=13
if [[ ${1:-} =~ ^1[23]$ ]]; then
    major=$1
    shift
fi
extras=(--extra "cuda$major" --extra "cudf$major")
# PyPI's torch pins CUDA 13 libraries.
[[ $major == 12 ]] || extras+=(--extra torch)
run() { UV_PROJECT_ENVIRONMENT=.venv-gpu python3 bootstrap.py "${extras[@]}" "$@"; }

run chipmill doctor
run pytest -m gpu
run python -m benchmarks --cases gpu "$@"
