PRICES = {"tea": 400, "cup": 900, "pot": 2500}


def prices():
    return PRICES
