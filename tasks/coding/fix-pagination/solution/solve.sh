#!/bin/bash
sed -i 's|len(items) // size|max(1, -(-len(items) // size))|; s|number \* size|(number - 1) * size|' paging.py
