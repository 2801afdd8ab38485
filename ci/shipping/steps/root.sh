# shellcheck shell=bash
# Two cached roots of Debian sid: "clean" is minimal, and "tools" builds RPMs and Debian packages.
# Steps run in a throwaway overlay of one. Remove the cache to get a newer sid.

ROOT_PACKAGES=(
    build-essential file iproute2 python3-dev python3-pip python3-setuptools cython3
    python3-numpy python3-packaging python3-pytest python3-pytest-timeout python3-hypothesis
    python3-cloudpickle rpm dnf5 createrepo-c rpmlint elfutils gnupg
    debhelper dh-python pybuild-plugin-pyproject lintian autopkgtest
)

# in_root clean|tools FILE FUNCTION [ARGUMENT...]: run a step there, in the current folder.
in_root() {
    local root
    root=$("$1_root")
    _enter --overlay-src "$root" --tmp-overlay / -- "${@:2}"
}

# _enter MOUNT... -- FILE FUNCTION [ARGUMENT...]
_enter() {
    local - options=() name prefix
    set +x # A proxy's address can hold a password.
    while [[ $1 != -- ]]; do options+=("$1") && shift; done
    for name in $SHIP_VARIABLES SHIP_VARIABLES http_proxy https_proxy no_proxy; do
        if [[ -v $name ]]; then options+=(--setenv "$name" "${!name}"); fi
    done
    prefix=$(environment bubblewrap "$NATIVE" "bubblewrap>=0.11")
    "$prefix/bin/bwrap" --clearenv "${options[@]}" --unshare-pid --die-with-parent \
        --proc /proc --dev /dev --perms 1777 --tmpfs /dev/shm \
        --ro-bind "$CHECKOUT" /checkout --bind "$PWD" /builddir --chdir /builddir \
        --ro-bind /etc/resolv.conf /etc/resolv.conf --ro-bind /etc/hosts /etc/hosts \
        --setenv PATH /usr/sbin:/usr/bin --setenv HOME /root --setenv LANG C.UTF-8 \
        --setenv DEBIAN_FRONTEND noninteractive /checkout/ci/shipping/step "${@:2}"
}

# as_builder COMMAND...: as in mock and sbuild, not as root and with no network.
as_builder() {
    chown -R nobody: /builddir
    HOME=$PWD unshare --net sh -c 'ip link set lo up && exec "$@"' - \
        setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
}

clean_root() { cached sid "$(declare -f _bootstrap)" _bootstrap; }

tools_root() {
    local - key
    set +x
    key=$(declare -f _bootstrap _add_tools _provision &&
        cat "$CHECKOUT"/ci/rpm/{debian-root.spec,*.py})
    cached sid-tools "$key ${ROOT_PACKAGES[*]}" _add_tools
}

prepare() { tools_root; }

_bootstrap() {
    local keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror archive proxy=
    PATH=$PATH:/usr/sbin:/sbin
    if ! command -v debootstrap || [[ ! -e $keyring ]]; then
        # Unpacked here, so that nothing is installed on the machine.
        mkdir -p apt/{lists,archives}/partial
        local apt=(apt-get -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt"
            -o Debug::NoLocking=1 -o APT::Sandbox::User=root)
        "${apt[@]}" update || true # An unrelated source may be broken; the next command tells.
        "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends \
            debootstrap debian-archive-keyring
        for archive in apt/archives/*.deb; do dpkg --extract "$archive" apt/files; done
        keyring=$PWD/apt/files$keyring
        PATH=$PWD/apt/files/usr/sbin:$PWD/apt/files/usr/bin:$PATH
        export DEBOOTSTRAP_DIR=$PWD/apt/files/usr/share/debootstrap
    fi
    # This machine's mirror and proxy, if it has them; else debootstrap's default.
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Component: main' |
        grep -m1 -E '^https?:.*/debian/$' || true)
    eval "$(apt-config shell proxy Acquire::http::Proxy || true)"
    http_proxy=${http_proxy:-$proxy} unshare --mount --pid --fork debootstrap --variant=minbase \
        --include=curl --keyring="$keyring" sid "$1" ${mirror:+"${mirror%/}"}

    printf '%s\n' force-unsafe-io path-exclude=/usr/share/{doc,man,locale}/\* \
        'path-include=/usr/share/doc/*nccl4py*' >"$1/etc/dpkg/dpkg.cfg.d/throwaway"
    {
        apt-config dump | grep -iE '^Acquire::(https?::|Check-|Retries)' || true
        echo 'Acquire::Languages "none"; APT::Install-Recommends "0"; APT::Get::Assume-Yes "1";'
    } >"$1/etc/apt/apt.conf.d/throwaway"
    chmod 600 "$1/etc/apt/apt.conf.d/throwaway"
    install -D -m 644 {,"$1"}/etc/ssl/certs/ca-certificates.crt || true
}

_add_tools() {
    local clean
    clean=$(clean_root)
    cp --archive "$clean/." "$1"
    echo "rpmlint==2.8.0 --hash=sha256:8a1b7b387c81b2b7be309ed52f283ac0ba636cc22c8e6dd1fe994d49dbc0a9cf" >pin
    "$DRIVER" -m pip download --no-deps --no-binary rpmlint --requirement pin
    _enter --bind "$1" / -- root _provision
}

_provision() {
    cd /tmp || return
    apt-get update
    apt-get install "${ROOT_PACKAGES[@]}"

    # rpmlint needs one script of devscripts, whose dependencies are fifty more packages.
    apt-get download devscripts
    dpkg --fsys-tarfile devscripts_*.deb | tar -x -C / ./usr/bin/checkbashisms
    # Fedora's configuration of rpmlint, but for its list of licences, which predates SPDX.
    tar -x -f /builddir/rpmlint-*.tar.gz
    install -D -m 644 -t /etc/xdg/rpmlint rpmlint-*/configs/Fedora/*.toml
    echo 'ValidLicenses = ["Apache-2.0", "MIT"]' >/etc/xdg/rpmlint/licenses.toml

    # Debian's Python does not look where Fedora installs.
    echo "/usr/lib64/$(py3versions --default)/site-packages" \
        >/usr/lib/python3/dist-packages/fedora-layout.pth
    # Tell RPM's empty database what the root holds, so that nothing has to run with --nodeps.
    python3 "$CHECKOUT/ci/rpm/measure_root.py" >provides
    rpmbuild -bb -D '_topdir /tmp' -D '_sourcedir /tmp' "$CHECKOUT/ci/rpm/debian-root.spec"
    rpm --install RPMS/noarch/debian-root-*.rpm
    apt-get clean
    rm -r /tmp/*
}
