#!/bin/bash
set -eu
rm -rf stage dist
mkdir stage
cp -r source/greeter stage/
echo "VERSION = $(cat VERSION)" >stage/greeter/version.py
python3 -m zipapp stage --main greeter.cli:run --output dist/greeter.pyz
