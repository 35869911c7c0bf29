#!/bin/sh
# `pip install` into the image's environment. pip runs from its wheel, so it is not installed there itself.
set -eu
if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi
wheel=$(ls /usr/share/python-wheels/pip-*.whl)
exec /opt/box/venv/bin/python "$wheel/pip" install --no-deps --no-cache-dir --disable-pip-version-check "$@"
