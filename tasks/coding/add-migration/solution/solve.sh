#!/bin/bash
cat >migrations/002_domain.sql <<'END'
ALTER TABLE users ADD COLUMN domain TEXT;
UPDATE users SET domain = lower(substr(email, instr(email, '@') + 1));
END
