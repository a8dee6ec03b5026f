from library.members import name_of

LOANS = {"Atlas": 1, "Cookbook": 2, "Dictionary": 1}


def borrower(title):
    return name_of(LOANS[title])
