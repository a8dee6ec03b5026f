#!/bin/bash
cat >cache.py <<'END'
class Cache:
    def __init__(self, limit=None):
        self._entries, self._limit = {}, limit

    def __len__(self):
        return len(self._entries)

    def get(self, key, default=None):
        if key in self._entries:
            self.put(key, self._entries[key])
        return self._entries.get(key, default)

    def put(self, key, value):
        self._entries.pop(key, None)
        self._entries[key] = value
        if self._limit is not None and len(self) > self._limit:
            del self._entries[next(iter(self._entries))]
END
