def page_count(items, size):
    return len(items) // size


def page(items, number, size):
    if not 1 <= number <= page_count(items, size):
        raise IndexError("no such page")
    start = number * size
    return items[start : start + size]
