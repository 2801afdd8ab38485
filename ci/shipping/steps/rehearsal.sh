# shellcheck shell=bash
# A release in miniature: sign a site with a throwaway key, serve it on loopback, and install from
# it with the manual's own lines. The functions named *_inside run in a root.

# shellcheck source=ci/shipping/steps/site.sh
source "$CHECKOUT/ci/shipping/steps/site.sh"

rehearse() {
    local public=$ADDRESS port installer
    mkdir site
    "$DRIVER" -u -m http.server --bind 127.0.0.1 --directory site 0 >server.log 2>&1 &
    # shellcheck disable=SC2064
    trap "kill $!" EXIT
    until port=$(grep -oP 'port \K\d+' server.log); do kill -0 $! && sleep 0.1; done
    export ADDRESS=http://127.0.0.1:$port no_proxy=127.0.0.1${no_proxy:+,$no_proxy}

    mkdir -m 700 keys
    gpg --homedir keys --batch --passphrase '' --quick-generate-key "Throwaway" rsa3072 sign never
    gpg --homedir keys --armor --export-secret-keys >throwaway.asc
    gpgconf --homedir keys --kill all
    _earlier_release
    (KEY=$PWD/throwaway.asc write_site)
    grep -F nccl4py-0.1-py3 site/simple/nccl4py/index.html || fail "the earlier release is gone"
    (KEY='' write_site) 2>refusal && fail "an unsigned release was added to a signed site"
    grep '^error: .* needs --key' refusal
    (SDIST=$PWD/other/${SDIST##*/} && install -D server.log "$SDIST" && write_site) 2>refusal &&
        fail "a build was published twice, from different sources"
    grep '^error: .* raise the build number' refusal

    for installer in pip conda dnf apt; do
        sed -n "/^## $installer$/,/^\`\`\`$/s/^\\$ //p" "$CHECKOUT/docs/install.md" |
            sed "s|$public|$ADDRESS|g; s/^sudo //" >"$installer.sh"
        grep -F "$ADDRESS" "$installer.sh" || fail "the manual has no lines for $installer"
    done
    [[ -d site/simple && -d site/conda && -d site/rpm/standin && -d site/deb ]] ||
        fail "the rehearsal needs all four formats in dist/: run ci/ship first"
    _pip
    with_conda _conda
    in_root tools rehearsal dnf_inside
    in_root clean rehearsal apt_inside
    (cd site && sha256sum --quiet -c "releases/$VERSION-$BUILD/SHA256SUMS")
    grep -qF "pkg:pypi/nccl4py@$VERSION" "site/releases/$VERSION-$BUILD/sbom.cdx.json"
    grep -q "nccl4py for ROCm" site/index.html
}

# _made_up NAME VERSION [REQUIREMENT]: an empty wheel, in ./others.
_made_up() {
    mkdir -p "made-up/$1"
    printf '[project]\nname = "%s"\nversion = "%s"\ndependencies = [%s]\n' "$1" "$2" "${3:+\"$3\"}" \
        >"made-up/$1/pyproject.toml"
    "$(build_python "$DEFAULT_PYTHON")" -m pip wheel --no-index --no-deps --no-build-isolation \
        --wheel-dir others "made-up/$1"
}

_earlier_release() {
    _made_up nccl4py 0.1
    mkdir -p site/{simple/nccl4py,releases/0.1-1}
    mv others/* site/simple/nccl4py
    (cd site && sha256sum simple/nccl4py/* >releases/0.1-1/SHA256SUMS)
}

_pip() (
    "$(build_python "$DEFAULT_PYTHON")" -m venv venv
    PATH=$PWD/venv/bin:$PATH
    export PIP_FIND_LINKS=$PWD/others
    # The plain name gives ours until NVIDIA's version passes it. Our own name always does.
    _made_up nccl4py "$VERSION"
    pip install --dry-run --no-deps --no-index --find-links "$DIST/wheel" nccl4py |
        grep -F "Would install nccl4py-$VERSION+rocm"
    _made_up nccl4py 999
    _made_up dependent 1 'nccl4py>=0.2'
    bash -ex pip.sh
    pip install dependent
    selftest "$PWD/venv/" nccl4py
    note "pip: ours, beside a made-up nccl4py 999 and after a package that requires nccl4py"
)

_conda() {
    conda create --prefix ./env --override-channels -c conda-forge "python=$DEFAULT_PYTHON"
    CONDA_PREFIX=$PWD/env CONDA_CHANNELS=conda-forge bash -ex conda.sh
    selftest "$PWD/env/" env/bin/nccl4py
    note "conda: installed by name"
}

dnf_inside() {
    local repository=site/rpm/standin package
    mkdir -p /etc/yum.repos.d /etc/rpm
    # Debian enables a plugin that keeps each download in a repository of its own.
    printf '[main]\nassumeyes=1\nplugins=0\n' >/etc/dnf/dnf.conf
    echo '%_pkgverify_level all' >/etc/rpm/macros.policy # as in Fedora 45
    ln -sf dnf5 /usr/bin/dnf
    bash -ex dnf.sh
    selftest /usr/lib64/ nccl4py
    dnf remove python3-nccl4py

    # From here on, only the checks that our .repo file asks for stand in the way.
    rm /etc/rpm/macros.policy
    gpg --batch --import throwaway.asc
    cp -a $repository kept
    package=$(echo $repository/python3-nccl4py-[0-9]*.rpm)
    sed -i 's/Collective operations/Tampered   operations/' "$package"
    createrepo_c $repository
    _refused "metadata that the signature does not match" 'repomd.xml.*Bad PGP signature'
    KEY=imported _sign $repository/repodata/repomd.xml
    _refused "a changed RPM" 'OpenPGP check .* failed'
    cp "$DIST"/rpm/*/"${package##*/}" $repository
    createrepo_c $repository
    KEY=imported _sign $repository/repodata/repomd.xml
    _refused "a sound RPM with no signature" 'not signed'
    rm -r $repository
    mv kept $repository
    note "dnf: installed by name with signature checks on, and refused a tampered RPM"
}

_refused() {
    dnf clean all
    if dnf install python3-nccl4py >refusal 2>&1; then fail "dnf took $1"; fi
    grep -E "$2" refusal || fail "dnf failed for another reason: $(<refusal)"
}

apt_inside() {
    bash -ex apt.sh
    selftest /usr/lib/python3/ nccl4py
    note "apt: installed by name in a minimal root, without the recommended RCCL"
}
