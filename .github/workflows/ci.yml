name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: Every check of .ci/run
    runs-on: ubuntu-24.04
    container:
      image: debian:stable # zizmor: ignore[unpinned-images] we follow Debian's updates
      options: --privileged # for the throwaway roots
    steps:
      - run: >-
          apt-get update && apt-get install --yes --no-install-recommends
          build-essential ca-certificates git gnupg python3-dev python3-venv valgrind
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  matrix:
    name: Read ci/matrix.toml
    runs-on: ubuntu-24.04
    outputs:
      python: ${{ steps.read.outputs.python }}
      architecture: ${{ steps.read.outputs.architecture }}
      fedora: ${{ steps.read.outputs.fedora }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - id: read
        run: ci/ship --print-matrix >> "$GITHUB_OUTPUT"

  tests:
    needs: matrix
    strategy:
      fail-fast: false
      matrix:
        python: ${{ fromJSON(needs.matrix.outputs.python) }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - run: ci/test --no-torch --python "$VERSION"
        env:
          VERSION: ${{ matrix.python }}

  packages:
    needs: matrix
    strategy:
      fail-fast: false
      matrix:
        architecture: ${{ fromJSON(needs.matrix.outputs.architecture) }}
        python: ${{ fromJSON(needs.matrix.outputs.python) }}
    runs-on: ${{ matrix.architecture == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - name: Build once, and test on every ROCm release
        run: ci/ship --all --python "$VERSION" --arch "$ARCHITECTURE" wheel conda
        env:
          VERSION: ${{ matrix.python }}
          ARCHITECTURE: ${{ matrix.architecture }}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: dist-${{ matrix.python }}-${{ matrix.architecture }}
          path: dist

  rpm:
    needs: matrix
    strategy:
      fail-fast: false
      matrix:
        fedora: ${{ fromJSON(needs.matrix.outputs.fedora) }}
    runs-on: ubuntu-24.04
    container:
      image: fedora:${{ matrix.fedora }} # zizmor: ignore[unpinned-images] the matrix names it
      options: --privileged # for mock
    steps:
      - run: dnf install -y createrepo_c diffutils gcc git mock python3 tar util-linux
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Build with mock, and install in its root
        run: ci/ship --thorough rpm
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: dist-fedora${{ matrix.fedora }}
          path: dist

  deb:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - run: sudo ci/ship --thorough deb
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: dist-deb
          path: dist

  reproducible:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - run: sudo ci/ship --check-reproducible
