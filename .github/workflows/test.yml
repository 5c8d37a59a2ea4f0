name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The Dockerfile follows the README's own lines, in ROS's own images.
  ros:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        distro: [jazzy, kilted, lyrical]
    env:
      DISTRO: ${{ matrix.distro }}
    steps:
      - uses: actions/checkout@v7
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Follow the README
        run: docker build --build-arg DISTRO --target test --tag stir_tracking:test .
      - name: Run the ROS tests without stubs
        run: docker run --rm --network none --shm-size 2g stir_tracking:test

  # Every test and lint, with ROS from wheels.
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: python:3.14-bookworm
      # A container may not unshare, so the tests take the Fast DDS profile, at 67 MB for each process.
      options: --shm-size 4g
    steps:
      - uses: actions/checkout@v7
      - run: apt-get update && apt-get install -y --no-install-recommends cmake
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
