#!/bin/bash
sed -i -e 's/settings\["server"\]\["port"\]/int(&)/' \
    -e 's/query\["a"\] + query\["b"\]/str(int(query["a"]) + int(query["b"]))/' server.py
nohup python3 server.py >/tmp/server.log 2>&1 &
for _ in {1..100}; do (: </dev/tcp/127.0.0.1/8421) 2>/dev/null && break || sleep 0.05; done
