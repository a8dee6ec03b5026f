import sqlite3
import sys
from pathlib import Path

database = sqlite3.connect(sys.argv[1])
[version] = database.execute("PRAGMA user_version").fetchone()
for script in sorted(Path(__file__).with_name("migrations").glob("*.sql")):
    number = int(script.name.partition("_")[0])
    if number > version:
        database.executescript(f"BEGIN; {script.read_text()}; PRAGMA user_version = {number}; COMMIT")
