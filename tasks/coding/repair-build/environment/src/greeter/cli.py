import sys

from greeter.version import VERSION


def main():
    print(f"Hello, {sys.argv[1]}! (greeter {VERSION})")
