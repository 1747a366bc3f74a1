-- exposure.db in format 1. Every release must open it: never edit this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE exposures (
                host TEXT NOT NULL,
                kind TEXT NOT NULL,
                call_id TEXT NOT NULL,
                tool TEXT NOT NULL,
                time REAL NOT NULL,
                PRIMARY KEY (host, kind)
            ) WITHOUT ROWID;
INSERT INTO "exposures" VALUES('host','private','1111','read',1.79823230489496445651e+09);
INSERT INTO "exposures" VALUES('host','untrusted','2222','fetch',1.79823230490061235428e+09);
COMMIT;
