from library.books import LOANS

NAMES = {1: "member one", 2: "member two"}


def name_of(number):
    return NAMES[number]


def loans_of(number):
    return sorted(title for title, member in LOANS.items() if member == number)
