# The variants of both recipes.

# The host backend needs a newer glibc than conda-forge's default.
c_stdlib_version:
  - "2.28"
# conda-forge has no hip-python. Our own channel has, and its packages are built with "required".
hip_python:
  - optional
# conda-forge pins the rest, so a feedstock's copy ends here.
c_stdlib:
  - sysroot
c_compiler:
  - gcc
c_compiler_version:
  - "14"
python:
  - 3.10.* *_cpython
  - 3.11.* *_cpython
  - 3.12.* *_cpython
  - 3.13.* *_cp313
  - 3.14.* *_cp314
  - 3.14.* *_cp314t
  - 3.15.* *_cp315
