name: AMD GPU

# Started by hand, since it needs a runner of your own with ROCm and two or more AMD GPUs.
on: workflow_dispatch

permissions:
  contents: read

jobs:
  gpu:
    runs-on: [self-hosted, linux, amd-gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu-test
