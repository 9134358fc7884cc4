# Builds the wheels and the npm packages. On a version tag it also publishes them, through the
# trusted publishing of PyPI and npm.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  platform:
    strategy:
      fail-fast: false
      matrix:
        # The engine needs the glibc that it was built with or a later one, so these are old.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15-intel, macos-15]
    runs-on: ${{ matrix.os }}
    env:
      FLOWSIM_COMPILE: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - run: pip install uv cibuildwheel
      - name: Build the wheels
        run: cibuildwheel --output-dir dist/wheels
        env:
          CIBW_BUILD: cp311-* cp312-* cp313-* cp314-*
          CIBW_SKIP: "*-musllinux_*"
          CIBW_ARCHS: native
          CIBW_ENVIRONMENT: FLOWSIM_COMPILE=1
          CIBW_TEST_COMMAND: flowsim run {project}/scenarios/fail-parent.flow.yaml
      - name: Build the npm packages
        run: |
          FLOWSIM_WHEEL=$(realpath dist/wheels/*-cp313-*.whl) node npm/building/prepare.cjs
          node npm/building/release.cjs engine build/engine
          node npm/building/release.cjs main build/main
          mkdir dist/engines dist/main
          npm pack ./build/engine --pack-destination dist/engines
          npm pack ./build/main --pack-destination dist/main
      - name: Try them outside the checkout
        run: |
          mkdir "$RUNNER_TEMP/trial"
          cd "$RUNNER_TEMP/trial"
          npm install --ignore-scripts "$GITHUB_WORKSPACE"/dist/{engines,main}/*.tgz
          npx flowsim run "$GITHUB_WORKSPACE/scenarios/fail-parent.flow.yaml"
          node --import bullmq-flowsim/register -e "setTimeout(console.log, 864e5, 'a day')"
        timeout-minutes: 5
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: platform
    runs-on: ubuntu-latest
    environment: release
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - uses: actions/download-artifact@v5
        with:
          path: artifacts
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(node -p 'require("./package.json").version')"
      - name: Gather the Python packages
        run: |
          pipx run build --sdist --outdir dist
          cp artifacts/*/wheels/*.whl dist
      - uses: pypa/gh-action-pypi-publish@release/v1
      - name: Publish to npm, with the engines first
        run: |
          for package in ./artifacts/*/engines/*.tgz ./artifacts/ubuntu-22.04/main/*.tgz; do
            npm publish "$package"
          done
