from shop.cart import Cart

first = Cart()
first.add("tea")
first.discount("cup", 50)
second = Cart()
second.add("cup")
print("the second customer should pay 900, and pays", second.total())
