name: GPU

# Never on pull requests: a stranger's code must not run on a self-hosted machine. Set the
# repository variable GPU_RUNNER to "true" once one is registered.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu  # timings need the GPU to themselves

jobs:
  check:
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make gpu-check
      - if: always()
        run: cat build/gpu-report.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-check
          path: |
            build/gpu-report.md
            build/gpu/*.log
            build/gpu/benchmarks.json
