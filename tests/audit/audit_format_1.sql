-- An audit record of format 1. Every release must open and verify it: never edit this file.
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE events (
            sequence INTEGER PRIMARY KEY,
            time INTEGER NOT NULL,
            kind TEXT NOT NULL,
            call_id TEXT,
            started INTEGER,
            client TEXT,
            tool TEXT,
            outcome TEXT,
            body TEXT NOT NULL,
            hash TEXT NOT NULL
        );
INSERT INTO "events" VALUES(3,1798227969193479,'pruned',NULL,NULL,NULL,NULL,NULL,'{"through":2,"hash":"c1901d4821c2cbac2fa533e3752ecf3fe71dab03cebc0e5883d27776a4fb1845"}','b0ceabdbf0a0f8a434703f3bc16401cda86e2e2d341388a167768ab361f272df');
INSERT INTO "events" VALUES(4,1798227969195774,'approved','fetched',NULL,NULL,NULL,NULL,'{"by":"terminal"}','8895cbb9e8cd98fbd06b359d5efea4ef5b7a0054d7f8e76c834d1aa45cce51d4');
INSERT INTO "events" VALUES(5,1798227969196193,'begun','fetched',1798227969196193,'café','(run)',NULL,'{"profile":"default","project":"/project","decision":"allow","rule":null,"arguments":{"command":["curl","caf\u00e9\udcff"]}}','550a62f1ed7100ee6666318d478fee8fbeb010f54bb445b13a60ab644974e5e8');
INSERT INTO "events" VALUES(6,1798227969196390,'ended','fetched',1798227969196193,'café','(run)','ok','{"report":{"call_id":"fetched","outcome":"ok","exit_code":0,"usage":{"wall_ms":3.5},"denials":[]},"hosts":[{"host":"example.org","port":443}]}','2621c8861b6f3345352cdd4d71f0bd2a4ff38ef7c70e19f8e690ab332426c22a');
INSERT INTO "events" VALUES(7,1798227969196526,'refused','refused',1798227969196526,'editor','echo','denied','{"profile":"default","project":"/project","decision":"deny","rule":null,"arguments":{"text":"hi"},"report":{"call_id":"refused","outcome":"denied","usage":{},"denials":[]}}','fab873bc5c7d54de6c4eb83fca64706ad3c13b4cdb8bf588f7bd64f244dddc78');
INSERT INTO "events" VALUES(8,1798227969196594,'begun','crashed',1798227969196594,'editor','echo',NULL,'{"profile":"default","project":"/project","decision":"allow","rule":null,"arguments":{"text":"hi"}}','4d7190f067c4e8e495bd82f1702374656a7eaee11f833fb31686294857f5629d');
INSERT INTO "events" VALUES(9,1798227969199932,'ended','crashed',1798227969196594,'editor','echo','interrupted','{}','b8726dcf29f8bae9da5d40336e1794bbfb6de960f9f2716e5e9158956f23ebf2');
INSERT INTO "events" VALUES(10,1798227969200580,'begun','unfinished',1798227969200580,'editor','echo',NULL,'{"profile":"default","project":"/project","decision":"allow","rule":null,"arguments":{"text":"hi"}}','b76dbce7dfb776851b9b6dccab82f6f19feb37bea779887243b554d5b8134abd');
CREATE TABLE running (sequence INTEGER PRIMARY KEY);
INSERT INTO "running" VALUES(10);
CREATE INDEX events_by_call ON events (call_id);
CREATE INDEX finished_calls ON events (started, sequence, client, tool, outcome)
            WHERE outcome IS NOT NULL;
COMMIT;
