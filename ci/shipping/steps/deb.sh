# shellcheck shell=bash
# The Debian package, on Debian sid. The functions named *_inside run in its root.

EDITION=$SYSTEM_VERSION-$BUILD

build() {
    in_root tools deb build_inside .
    publish deb ./*.{deb,dsc,tar.*,changes,buildinfo}
}

build_inside() {
    mkdir -p "$1"
    cd "$1" || return
    cp "$SDIST" "nccl4py_$SYSTEM_VERSION.orig.tar.gz"
    unpack
    as_builder env --chdir=source dpkg-buildpackage --no-sign
}

again() {
    local package
    in_root tools deb build_inside the/second
    for package in the/second/*.deb; do same "$package" "$DIST/deb/${package##*/}"; done
}

# try RCCL...: the profiles need the tools' compiler. The rehearsal installs in the clean root.
try() { in_root tools deb try_inside "$@"; }

try_inside() {
    apt-get install "$DIST/deb/python3-nccl4py_$EDITION"_*.deb
    dpkg-query --show --showformat='${Recommends}\n' python3-nccl4py | grep librccl1
    selftest /usr/lib/python3/ nccl4py
    check_install python3 nccl4py none "$@"
    apt-get purge python3-nccl4py
    if find /usr /etc -name '*nccl*' | grep .; then fail "removal left those files"; fi
}

review() { in_root tools deb review_inside; }

review_inside() {
    cp "$DIST/deb"/*_{"$EDITION"[._]*,"$SYSTEM_VERSION".orig.*} .
    as_builder lintian --display-info --fail-on error,warning ./*.changes
    apt-get install ./python3-nccl4py_*.deb
    autopkgtest --no-built-binaries ./*.dsc -- null
}
