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
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with: { persist-credentials: false }
      - run: ci/gpu-test
