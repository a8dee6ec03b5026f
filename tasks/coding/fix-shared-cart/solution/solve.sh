#!/bin/bash
sed -i 's/items=\[\]/items=()/; s/self.items = items/self.items = list(items)/' shop/cart.py
sed -i 's/return PRICES/return dict(PRICES)/' shop/catalog.py
