#!/bin/bash
sed -i -e '1,2d' -e 's/^def borrower.*/&\n    from library.members import name_of\n/' library/books.py
