#!/bin/bash
count=0
find $1 -name '*.txt' | while read path; do
    target=$2/${path#$1/}
    mkdir -p $(dirname $target)
    cp $path $target
    count=$((count + 1))
done
echo $count
