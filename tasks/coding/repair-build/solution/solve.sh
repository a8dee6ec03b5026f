#!/bin/bash
sed -i -e 's/mkdir stage/mkdir stage dist/; s|source/|src/|; s/cli:run/cli:main/' \
    -e "s/VERSION = \$(cat VERSION)/VERSION = '\$(cat VERSION)'/" build.sh
./build.sh
