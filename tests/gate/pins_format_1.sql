-- pins.db in format 1. Every release must open it: never edit this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE pins (
                server TEXT NOT NULL,
                name TEXT NOT NULL,
                definition TEXT NOT NULL,
                PRIMARY KEY (server, name)
            );
INSERT INTO "pins" VALUES('notes','"(instructions)"','""');
INSERT INTO "pins" VALUES('notes','"read"','{"description":"Reads a note.","name":"read"}');
COMMIT;
