name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: debian:12
    steps:
      - name: Install the compilers
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates curl g++ git make python3-dev python3-venv
          curl -fsSLO https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg -i cuda-keyring_1.1-1_all.deb && rm cuda-keyring_1.1-1_all.deb
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends cuda-minimal-build-13-0
          echo /usr/local/cuda/bin >>"$GITHUB_PATH"
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - run: .ci/run all

  wheel:
    if: startsWith(github.ref, 'refs/tags/')
    needs: checks
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: [cp310, cp311, cp312] # cp312's stable ABI serves every later Python
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run --spec 'cibuildwheel>=3,<4' cibuildwheel
        env:
          CIBW_BUILD: ${{ matrix.python }}-manylinux_*
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ runner.arch }}
          path: wheelhouse/*.whl
