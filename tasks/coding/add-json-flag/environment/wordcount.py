import argparse
import re
from collections import Counter

parser = argparse.ArgumentParser()
parser.add_argument("file")
arguments = parser.parse_args()

with open(arguments.file) as file:
    counts = Counter(re.findall(r"[a-z]+", file.read().lower()))
ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
for word, count in ranked:
    print(count, word)
