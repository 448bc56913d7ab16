name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: buildpack-deps:bookworm
      # Docker's default profile forbids the namespaces that the Linux backend needs.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: .ci/run

  windows:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: windows-2022, python: "3.11" }
          - { os: windows-2025, python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash # It stops at the first command that fails, which PowerShell does not.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --upgrade pip
      - run: python -m pip install . --group test
      - name: Set up, twice
        run: |
          stockade setup --dry-run --waive network
          stockade setup --waive network
          stockade setup | tee "$RUNNER_TEMP/again.txt"
          grep -q "needed no change" "$RUNNER_TEMP/again.txt"
      # A reported gap excuses a conformance failure, so no gap but Windows' own two may be reported.
      - name: Doctor
        run: |
          stockade doctor --json >"$RUNNER_TEMP/doctor.json" || true
          cat "$RUNNER_TEMP/doctor.json"
          jq -e '.error == null
            and ([.guarantees[].gaps[].name] | sort) == ["network.dns", "network.token"]
            and ([.guarantees[].checks[]] | unique) == ["blocked"]' "$RUNNER_TEMP/doctor.json"
      - run: python -m pytest tests/conformance tests/unit/{common,cli,proxy} tests/unit/policy/test_network_rules.py tests/integration/proxy
        if: ${{ !cancelled() }}
        env:
          STOCKADE_TEST_DIRECTORY: C:\ # Open to every account, so that only the token can refuse a write.
      - name: Job limits and junctions, which Wine cannot show
        if: ${{ !cancelled() }}
        run: |
          python -m pip install pywin32
          python -m pytest tests/integration/backends/windows/test_job_limits.py tests/unit/backends/windows/filesystem/test_ntfs.py tests/integration/backends/windows/filesystem
      - name: Uninstall, and check that nothing is left
        if: ${{ !cancelled() }}
        run: |
          stockade uninstall
          stockade uninstall --dry-run | tee "$RUNNER_TEMP/left.txt"
          grep -qx "nothing to remove.*" "$RUNNER_TEMP/left.txt"
          if net user | grep Stockade; then exit 1; fi

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install --upgrade pip
      - run: python -m pip install . --group test
      - run: stockade doctor
      - run: python -m pytest tests/conformance tests/unit/{common,policy,cli,proxy,backends/macos} tests/integration/{sandbox,cli,proxy,backends/macos}
        if: ${{ !cancelled() }}
