# The tests on the oldest versions that the README claims.
name: Oldest versions

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [super_gradients_oldest, detectron2_torch1, race, lightgbm_oldest, nemo_oldest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install nox
      - run: python -m nox -s ${{ matrix.session }}
