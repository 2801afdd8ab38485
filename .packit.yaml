# Copr builds, by Packit. The targets are the Fedora releases of ci/matrix.toml.
upstream_tag_template: v{version}
srpm_build_deps: [python3-build, python3-cython, python3-pip, python3-setuptools]
# The specs' own versions and releases stand.
update_release: false

packages:
  python-nccl4py:
    specfile_path: rpm/python-nccl4py.spec
    actions:
      get-current-version: rpmspec --srpm --query --queryformat %{version} rpm/python-nccl4py.spec
      create-archive:
        - python3 -m build --sdist --no-isolation --outdir rpm
        - find rpm -name nccl4py-*.tar.gz
  python-hip-python:
    specfile_path: rpm/python-hip-python.spec
    actions:
      get-current-version: echo 10.0.0.0.1.2
      create-archive:
        - recipe/hip-python/download 10.0.0.0.1.2 3.12 rpm
        - find rpm -name hip_python-*.whl
      fix-spec-file: "true"

jobs:
  - job: copr_build
    trigger: pull_request
    targets: &targets [fedora-43, fedora-44, fedora-45, fedora-rawhide]
  - job: copr_build
    trigger: release
    project: nccl4py-rocm
    preserve_project: true
    targets: *targets
