# Repackages AMD's hip-python wheels, for our own channel: conda-forge takes only builds from source.
#
# The caller supplies, as variants, `python`, `rocm` and `hip_python_version` from ci/matrix.toml,
# and in HIP_PYTHON_WHEELS a folder with that release's wheels, fetched by their hashes.
schema_version: 1

package:
  name: hip-python
  version: ${{ hip_python_version }}

source:
  path: ${{ env.get("HIP_PYTHON_WHEELS", default="wheels") }}
  use_gitignore: false

build:
  number: 0
  skip:
    - not (linux and x86_64)
  script:
    - python -m pip install --no-index --no-deps --no-compile ./*.whl
    - rm "${SP_DIR}"/*.dist-info/direct_url.json
    - find "${SP_DIR}"/hip_python-*.dist-info -name LICENSE -exec cp {} . \;
  # The binaries stay exactly as AMD built them.
  dynamic_linking:
    binary_relocation: false
  prefix_detection:
    ignore: true

requirements:
  host:
    - python
    - pip
  run:
    - python
    - __glibc >=2.28
  run_constraints:
    - rocm-core ${{ rocm }}.*

tests:
  - python:
      imports:
        - ${{ "hip.hip" if match(rocm, "<10") else "rocm.bindings.hip" }}
      pip_check: true

about:
  homepage: https://github.com/ROCm/hip-python
  summary: AMD's Python bindings for HIP, repackaged from their wheels
  license: MIT
  license_file: LICENSE

extra:
  recipe-maintainers:
    - PLACEHOLDER-MAINTAINER
