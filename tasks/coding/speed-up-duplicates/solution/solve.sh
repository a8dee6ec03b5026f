#!/bin/bash
cat >repeats.py <<'END'
def repeated(values):
    """The values that occur more than once, in the order of their second occurrence."""
    seen, found = set(), {}
    for value in values:
        if value in seen:
            found[value] = None
        seen.add(value)
    return list(found)
END
