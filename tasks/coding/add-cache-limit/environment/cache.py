class Cache:
    def __init__(self):
        self._entries = {}

    def __len__(self):
        return len(self._entries)

    def get(self, key, default=None):
        return self._entries.get(key, default)

    def put(self, key, value):
        self._entries[key] = value
