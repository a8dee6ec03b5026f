from library.books import borrower
from library.members import loans_of

print(borrower("Cookbook"), loans_of(1))
