#!/usr/bin/env bash
# Run the tests on other versions of Python, torch and the frameworks: all sets, or those that are named.
# torch comes from conda-forge, whose CPU builds are a tenth of the size of PyPI's.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v micromamba > /dev/null || { echo "this needs micromamba: https://mamba.readthedocs.io" >&2; exit 2; }
[ $# -gt 0 ] || set -- oldest middle newest

failed=()
for name in "$@"; do
    case $name in
        oldest) conda=(python=3.10 pytorch-cpu=2.6) pins=requirements/oldest.txt ;;
        middle) conda=(python=3.12 pytorch-cpu=2.9) pins=/dev/null ;;
        newest) conda=(python=3.13 'pytorch-cpu>=2.14') pins=/dev/null ;;
        *) echo "unknown set $name; there are oldest, middle and newest" >&2; exit 2 ;;
    esac
    prefix=$PWD/.versions/$name
    if [ ! -e "$prefix/ready" ]; then
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge pip "${conda[@]}"
        install=("$prefix/bin/python" -m pip install --quiet --constraint "$pins")
        "${install[@]}" --requirement requirements/test.txt --editable .
        DS_BUILD_OPS=0 "${install[@]}" --no-build-isolation deepspeed
        touch "$prefix/ready"
    fi
    "$prefix/bin/python" -m precision_hooks doctor | sed -n 1p
    "$prefix/bin/python" -m pytest --quiet --numprocesses 2 --dist loadgroup || failed+=("$name")
done
[ ${#failed[@]} -eq 0 ] || { echo "failed: ${failed[*]}" >&2; exit 1; }
