name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  matrix:
    name: Read ci/matrix.toml
    runs-on: ubuntu-24.04
    outputs:
      python: ${{ steps.read.outputs.python }}
      architecture: ${{ steps.read.outputs.architecture }}
      fedora: ${{ steps.read.outputs.fedora }}
    steps:
      - uses: actions/checkout@v4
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
      - uses: actions/checkout@v4
      - run: ci/test --no-torch --python "$VERSION"
        env:
          VERSION: ${{ matrix.python }}

  packages:
    needs: matrix
    strategy:
      fail-fast: false
      matrix:
        format: [wheel, conda]
        architecture: ${{ fromJSON(needs.matrix.outputs.architecture) }}
        python: ${{ fromJSON(needs.matrix.outputs.python) }}
    runs-on: ${{ matrix.architecture == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    steps:
      - uses: actions/checkout@v4
      - name: Build once, and test on every ROCm release
        run: ci/ship --all --python "$VERSION" --arch "$ARCHITECTURE" "$FORMAT"
        env:
          VERSION: ${{ matrix.python }}
          ARCHITECTURE: ${{ matrix.architecture }}
          FORMAT: ${{ matrix.format }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.format }}-${{ matrix.python }}-${{ matrix.architecture }}
          path: |
            dist
            build/ship

  rpm:
    needs: matrix
    strategy:
      fail-fast: false
      matrix:
        fedora: ${{ fromJSON(needs.matrix.outputs.fedora) }}
    runs-on: ubuntu-24.04
    container:
      image: fedora:${{ matrix.fedora.release }}
      options: --privileged  # the install tests mount in a namespace of their own
    steps:
      - name: Install Fedora's own tools and macros
        run: >-
          dnf install -y git python3 tar gcc util-linux rpm-build createrepo_c rpmlint
          rpmautospec-rpm-macros pyproject-rpm-macros python3-devel python3-pip python3-setuptools
          python3-cython python3-numpy python3-packaging python3-pytest python3-pytest-timeout
          python3-hypothesis python3-ml-dtypes python3-cloudpickle
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ci/ship --thorough --rocm "$ROCM" rpm
        env:
          ROCM: ${{ matrix.fedora.rocm }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: rpm-fedora${{ matrix.fedora.release }}
          path: |
            dist
            build/ship

  reproducible:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: ci/ship --check-reproducible wheel conda
