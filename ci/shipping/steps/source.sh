# shellcheck shell=bash
# The sdist, from which every package is built, and the lints of the workflows.

# Build the sdist here, from the checkout's files, edits included, without what git ignores.
_sdist() {
    local top=nccl4py-$VERSION
    mkdir tree
    git -C "$CHECKOUT" ls-files --cached --others --exclude-standard |
        tar -c -C "$CHECKOUT" --ignore-failed-read --files-from=- | tar -x -C tree
    (cd tree && find . -type f | sort) >given
    (cd tree && "$(build_python "$DEFAULT_PYTHON")" -c \
        'from setuptools import build_meta; build_meta.build_sdist("../raw")')
    tar -x -f "raw/$top.tar.gz"

    # It holds what git does, and nothing generated but its metadata.
    (cd "$top" && find . -type f | sort) | grep -vE '/PKG-INFO$|/setup.cfg$|\.egg-info/' >held
    diff given held || fail "MANIFEST.in leaves out the files marked <, and adds those marked >"
    # Otherwise an installer may trust its list, and seek hip-python for a free-threaded Python.
    grep -qix 'dynamic: requires-dist' "$top/PKG-INFO"

    # setuptools leaves times, owners, the umask and any order in its archive.
    tar -c --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
        --mode=u=rwX,go=rX "$top" | gzip --no-name >"$top.tar.gz"
}

sdist() {
    _sdist
    publish source "${SDIST##*/}"

    # A conda-forge feedstock's recipes: from the published sdist, with conda-forge's own pins.
    local recipes=$CHECKOUT/recipe url=$ADDRESS/releases/$VERSION-$BUILD/${SDIST##*/} name
    for name in recipe.yaml meta.yaml; do
        sed "/^source:/,/^$/c source:\n  url: $url\n  sha256: $(sha256sum <"$SDIST" | cut -c -64)\n" \
            "$recipes/$name" >"$name"
    done
    sed '/^# conda-forge pins/,$d' "$recipes/conda_build_config.yaml" >conda_build_config.yaml
    publish source/recipe ./*.yaml "$recipes/build.sh"
}

again() {
    _sdist
    same "${SDIST##*/}" "$SDIST"
}

lint_workflows() {
    use actionlint shellcheck zizmor
    cd "$CHECKOUT" || return
    actionlint
    zizmor --offline .github
    shellcheck --external-sources ci/ship ci/shipping/step ci/shipping/steps/*.sh \
        recipe/hip-python/download
}
