from shop.catalog import prices


class Cart:
    def __init__(self, items=[]):
        self.items = items
        self.prices = prices()

    def add(self, item):
        self.items.append(item)

    def discount(self, item, percent):
        self.prices[item] -= self.prices[item] * percent // 100

    def total(self):
        return sum(self.prices[item] for item in self.items)
