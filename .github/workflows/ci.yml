name: CI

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
  tox:
    name: ${{ matrix.tox }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, python: "3.11", tox: lint}
          - {os: ubuntu-latest, python: "3.11", tox: lowest}
          - {os: ubuntu-latest, python: "3.11", tox: py311}
          - {os: ubuntu-latest, python: "3.12", tox: py312}
          - {os: ubuntu-latest, python: "3.13", tox: py313}
          - {os: ubuntu-latest, python: "3.14", tox: py314}
          - {os: ubuntu-latest, python: "3.14t", tox: py314t}
          - {os: ubuntu-latest, python: "3.15", tox: py315}
          - {os: macos-latest, python: "3.12", tox: py312}
          - {os: macos-latest, python: "3.15", tox: py315}
          - {os: windows-latest, python: "3.12", tox: py312}
          - {os: windows-latest, python: "3.15", tox: py315}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          allow-prereleases: true
      - run: python -m pip install tox
      - run: python -m tox run -e ${{ matrix.tox }} --skip-missing-interpreters false
