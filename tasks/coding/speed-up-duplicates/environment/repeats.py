def repeated(values):
    """The values that occur more than once, in the order of their second occurrence."""
    found = []
    for index, value in enumerate(values):
        if value in values[:index] and value not in found:
            found.append(value)
    return found
