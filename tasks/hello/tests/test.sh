#!/bin/bash
if [ "$(bash greet.sh)" = "Hello, world!" ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
