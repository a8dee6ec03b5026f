#!/bin/bash
reward=1
# Usage: expect OUTPUT COMMAND...
expect() {
    local found
    found=$(timeout 10 "${@:2}" 2>&1)
    [ "$found" = "$1" ] || { reward=0; printf '%s\nexpected: %s\nfound: %s\n' "${*:2}" "$1" "$found"; }
}

file=$(mktemp)
sql() { echo "import sqlite3; database = sqlite3.connect('$file'); $1"; }
python3 -c "$(sql "database.executescript('''CREATE TABLE users (id INTEGER PRIMARY KEY, email TEXT NOT NULL);
    INSERT INTO users VALUES (4, 'a@Example.ORG'), (9, 'b.c@mail.test'); PRAGMA user_version = 1''')")"
expect "" python3 migrate.py "$file"
expect "" python3 migrate.py "$file"
expect "[(4, 'a@Example.ORG', 'example.org'), (9, 'b.c@mail.test', 'mail.test')]" \
    python3 -c "$(sql "print(database.execute('SELECT id, email, domain FROM users').fetchall())")"
echo $reward >/logs/verifier/reward.txt
