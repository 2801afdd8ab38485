# conda-forge has no hip-python, so a feedstock there sets this to "optional".
hip_python:
  - required
