name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: |
            requirements.txt
            pyproject.toml
      # Where CI is set, as it is here, the SLURM tests fail without SLURM instead of being skipped.
      - name: Install SLURM
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends slurmctld slurmd slurm-client munge
      - run: make test
