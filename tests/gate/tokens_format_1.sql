-- tokens.db in format 1. Every release must open it: never edit this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE tokens (
                id TEXT PRIMARY KEY,
                client TEXT NOT NULL,
                created REAL NOT NULL,
                expires REAL,
                hash TEXT NOT NULL UNIQUE
            );
INSERT INTO "tokens" VALUES('0a0a0a0a','editor',1798232304.87247,NULL,'672bc71cf6f54f2d8419416b7652c7eb7f6c5115c12f22e18a81c511ae3f7320');
COMMIT;
