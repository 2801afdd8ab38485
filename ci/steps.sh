# Shared by ci/test, ci/gpu-test, ci/docs and .ci/run, which source it from the top of the checkout.

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
failures=()

fail() {
    echo "$0: $*" >&2
    exit 1
}

# step TITLE COMMAND...: run something that the rest depends on.
step() {
    local start=$SECONDS
    echo "==> $1"
    "${@:2}"
    echo "    $((SECONDS - start)) s"
}

# check TITLE PROGRAM...: run a check. If it fails, carry on, and let `finish` report it.
check() {
    local start=$SECONDS
    echo "==> $1"
    "${@:2}" || failures+=("$1")
    echo "    $((SECONDS - start)) s"
}

finish() {
    if ((${#failures[@]})); then
        printf 'FAILED: %s\n' "${failures[@]}" >&2
        exit 1
    fi
    echo "$0: every check passed, in $SECONDS s"
}

# use_environment NAME PYTHON GROUP...: put .envs/NAME first on PATH, with those dependency groups.
use_environment() {
    local folder=$PWD/.envs/$1 python=$2 groups=("${@:3}") recipe
    recipe="$folder $("$python" -VV) ${groups[*]} $(sed -n '/^\[dependency-groups/,/^\[tool/p' pyproject.toml)"
    if [[ ! -f $folder/recipe || $(<"$folder/recipe") != "$recipe" ]]; then
        "$python" -m venv --clear "$folder" ||
            fail "$python cannot make an environment: install its venv module (python3-venv)"
        "$folder/bin/python" -m pip install --quiet --upgrade "pip>=25.1"
        "$folder/bin/python" -m pip install --quiet "${groups[@]/#/--group=}"
        echo "$recipe" >"$folder/recipe"
    fi
    export PATH=$folder/bin:$PATH
}

# Build a wheel into $scratch/dist by way of the sdist, and install it without its dependencies.
install_package() {
    python -m build --no-isolation --outdir "$scratch/dist" >"$scratch/build.log" 2>&1 ||
        { cat "$scratch/build.log"; fail "the build failed"; }
    python -m pip install --quiet --force-reinstall --no-deps "$scratch"/dist/*.whl
}
