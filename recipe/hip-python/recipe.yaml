# Repackages AMD's hip-python wheels, for our own channel: conda-forge takes only builds from source.
# variants.yaml builds the one that suits every ROCm release. For another version that ci/matrix.toml
# pins, pass --variant hip_python_version=VERSION --variant python=PYTHON.
schema_version: 1

package:
  name: hip-python
  version: ${{ hip_python_version }}

source:
  # Wheels from ./download; with none, the script runs that itself.
  - if: env.exists("HIP_PYTHON_WHEELS")
    then:
      path: ${{ env.get("HIP_PYTHON_WHEELS") }}
      use_gitignore: false

build:
  number: 1
  skip:
    - not (linux and x86_64)
  script:
    - ls ./*.whl || "${RECIPE_DIR}/download" "${PKG_VERSION}" "${PY_VER}" .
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
    - rocm-core ${{ ">=6.2" if match(hip_python_version, ">=10") else hip_python_version[:3] ~ ".*" }}

tests:
  - python:
      imports:
        - ${{ "hip.hip" if match(hip_python_version, "<10") else "rocm.bindings.hip" }}
      pip_check: true

about:
  homepage: https://github.com/ROCm/hip-python
  summary: AMD's Python bindings for HIP, repackaged from their wheels
  license: MIT
  license_file: LICENSE

extra:
  recipe-maintainers:
    - PLACEHOLDER-MAINTAINER
