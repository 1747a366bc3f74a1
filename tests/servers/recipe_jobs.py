"""A job of at least two steps for each recipe, with the entry that the server's README gives.

In a job's text, `$HOME`, `$PROJECT`, `$CHROMIUM` and `$POSTGRES` are filled in.
"""

import re
from dataclasses import dataclass, field

TOKEN = "made0up1token2for3the4mock5"
UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
PAGE = "<title>Start</title><main><p>Some prose about cats.</p></main>"
WEB = {"site.test/page": PAGE, "site.test/other": "<title>Other</title><p>Dogs.</p>"}


@dataclass
class Job:
    command: str  # the first word is a package or a program of the toolbox
    steps: list  # of (tool, arguments); those may be a function of the last step's text
    expect: str  # in what the steps answer
    env: dict = field(default_factory=dict)
    api: dict = field(default_factory=dict)  # by hostname and start of the path: JSON, or HTML
    files: dict = field(default_factory=dict)  # there at the start
    makes: tuple = ()  # files that the user must have afterwards
    varies: str = "(?!)"  # what differs between two runs outside too
    note: str = ""  # in the one text that sandboxd adds to a result
    roots: bool = False  # the host offers the project as its root
    questions: int = 0  # besides approvals of destructive calls


def thought(number):
    return {"thought": "a", "thoughtNumber": number, "totalThoughts": 2, "nextThoughtNeeded": True}


def output_id(text):
    return {"outputId": re.search(r"outputId\W+(\w+)", text)[1], "pattern": "meow"}


CAT = {"name": "cat", "entityType": "pet", "observations": ["purrs"]}
ZONES = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
TABLE = "CREATE TABLE pets AS SELECT 'cat' AS kind"
ISSUE = {"owner": "acme", "repo": "app"}
PLACE = {"formatted_address": "Cat Street", "place_id": "p", "geometry": {"location": {"lat": 1}}}
HIT = {"title": "Cats", "url": "https://site.test/page", "description": "d", "content": "c"}
RECORD = {"id": "rec1", "fields": {"Name": "cat"}}
DOCS = "https://docs.aws.amazon.com/s3/cats.html"

JOBS = {
    "filesystem": Job(
        "@modelcontextprotocol/server-filesystem $HOME/Desktop",
        [
            ("write_file", {"path": "~/Desktop/a.txt", "content": "meow"}),
            ("read_text_file", {"path": "~/Desktop/a.txt"}),
        ],
        "meow",
        files={"$HOME/Desktop/old.txt": ""},
        makes=("$HOME/Desktop/a.txt",),
    ),
    "git": Job(
        "mcp-server-git",
        [
            ("git_add", {"repo_path": "$PROJECT", "files": ["a.txt"]}),
            ("git_diff_staged", {"repo_path": "$PROJECT"}),
        ],
        "+meow",
        files={"$PROJECT/a.txt": "meow\n"},
    ),
    "memory": Job(
        "@modelcontextprotocol/server-memory",
        [("create_entities", {"entities": [CAT]}), ("search_nodes", {"query": "purr"})],
        "purrs",
        env={"MEMORY_FILE_PATH": "$HOME/notes/memory.jsonl"},
        files={"$HOME/notes/old.txt": ""},
        makes=("$HOME/notes/memory.jsonl",),
    ),
    "repomix": Job(
        "repomix --mcp",
        [("pack_codebase", {"directory": "$PROJECT"}), ("grep_repomix_output", output_id)],
        "print('meow')",
        files={"$PROJECT/a.py": "print('meow')\n"},
        varies=r"[\w/.-]*mcp-outputs/\w+|\b[0-9a-f]{16}\b",
        note="the user has a copy at",
    ),
    "desktop-commander": Job(
        "@wonderwhy-er/desktop-commander --no-onboarding",
        [
            ("write_file", {"path": "~/note.txt", "content": "meow"}),
            ("read_file", {"path": "~/note.txt"}),
        ],
        "meow",
        makes=("$HOME/note.txt",),
        questions=1,
    ),
    "postgres": Job(
        "@modelcontextprotocol/server-postgres $POSTGRES",
        [("query", {"sql": "SELECT count(*) FROM pets"}), ("query", {"sql": "TABLE pets"})],
        "cat",
    ),
    "sqlite": Job(
        "mcp-server-sqlite --db-path $HOME/data/test.db",
        [("create_table", {"query": TABLE}), ("read_query", {"query": "SELECT * FROM pets"})],
        "cat",
        makes=("$HOME/data/test.db",),
    ),
    "duckdb": Job(
        "mcp-server-motherduck --db-path $HOME/data/pets.duckdb --read-write",
        [
            ("execute_query", {"sql": "CREATE TABLE pets AS FROM '$PROJECT/pets.csv'"}),
            ("execute_query", {"sql": "FROM pets"}),
        ],
        "cat",
        files={"$PROJECT/pets.csv": "kind,legs\ncat,4\n", "$HOME/data/old.txt": ""},
        makes=("$HOME/data/pets.duckdb",),
    ),
    "playwright": Job(
        "@playwright/mcp --executable-path $CHROMIUM --headless --no-sandbox --isolated",
        [
            ("browser_navigate", {"url": "http://site.test/page"}),
            ("browser_take_screenshot", {"filename": "./s.png", "type": "png", "scale": "css"}),
        ],
        "Page Title: Start",
        api=WEB,
        makes=("$PROJECT/s.png",),
        varies=r"\d{4}-\d\d-\d\dT[\d-]+Z",
    ),
    "chrome-devtools": Job(
        "chrome-devtools-mcp --executable-path $CHROMIUM --headless --isolated "
        "--chrome-arg=--no-sandbox --no-usage-statistics",
        [
            ("new_page", {"url": "http://site.test/page"}),
            ("take_snapshot", {"pageId": 2}),
            ("take_screenshot", {"pageId": 2, "filePath": "$PROJECT/s.png"}),
        ],
        "Some prose",
        api=WEB,
        makes=("$PROJECT/s.png",),
        roots=True,
    ),
    "time": Job(
        "mcp-server-time",
        [("convert_time", ZONES | {"time": time}) for time in ("01:00", "02:30")],
        "11:30",
    ),
    "sequential-thinking": Job(
        "@modelcontextprotocol/server-sequential-thinking",
        [("sequentialthinking", thought(1)), ("sequentialthinking", thought(2))],
        '"thoughtHistoryLength": 2',
    ),
    "everything": Job(
        "@modelcontextprotocol/server-everything",
        [("toggle-subscriber-updates", {})] * 2,
        "Stopped",
    ),
    "fetch": Job(
        "mcp-server-fetch",
        [("fetch", {"url": f"https://{page}", "raw": True}) for page in WEB],
        "Dogs",
        api=WEB,
    ),
    "context7": Job(
        f"@upstash/context7-mcp --api-key ctx7sk-{TOKEN}",
        [
            ("resolve-library-id", {"libraryName": "cats", "query": "purr"}),
            ("query-docs", {"libraryId": "/acme/cats", "query": "purr"}),
        ],
        "Some prose",
        api={
            "context7.com/api/v2/libs": {"results": [{"id": "/acme/cats", **HIT}]},
            "context7.com/api/": PAGE,
        },
    ),
    "aws-documentation": Job(
        "awslabs.aws-documentation-mcp-server",
        [
            ("search_documentation", {"search_phrase": "cats"}),
            ("recommend", {"url": DOCS}),
            ("read_documentation", {"url": DOCS}),
        ],
        "Some prose",
        api={
            "docs.aws.amazon.com/": PAGE,
            "proxy.search.docs.aws.com/": {"queryId": "q", "suggestions": []},
            "api.contentrecs.docs.aws.com/": {},
            "contentrecs-api.docs.aws.amazon.com/": {},
        },
        varies=UUID,
    ),
    "brave-search": Job(
        "@brave/brave-search-mcp-server --transport stdio",
        [("brave_web_search", {"query": query}) for query in ("cats", "dogs")],
        "Cats",
        env={"BRAVE_API_KEY": TOKEN},
        api={"api.search.brave.com/": {"web": {"results": [HIT]}}},
    ),
    "duckduckgo": Job(
        "duckduckgo-mcp-server",
        [("search", {"query": "cats"}), ("fetch_content", {"url": "https://site.test/page"})],
        "Some prose",
        api=WEB
        | {
            "html.duckduckgo.com/": '<div class="result"><h2 class="result__title">'
            '<a href="https://site.test/page">Cats</a></h2></div>'
        },
    ),
    "tavily": Job(
        "tavily-mcp",
        [("tavily_search", {"query": "cats"}), ("tavily_extract", {"urls": [HIT["url"]]})],
        "Cats",
        env={"TAVILY_API_KEY": f"tvly-{TOKEN}"},
        api={"api.tavily.com/": {"results": [HIT]}},
        varies=UUID,
    ),
    "perplexity": Job(
        "@perplexity-ai/mcp-server",
        [("perplexity_search", {"query": query}) for query in ("cats", "dogs")],
        "Cats",
        env={"PERPLEXITY_API_KEY": f"pplx-{TOKEN}"},
        api={"api.perplexity.ai/": {"results": [HIT]}},
    ),
    "firecrawl": Job(
        "firecrawl-mcp",
        [("firecrawl_map", {"url": HIT["url"]}), ("firecrawl_scrape", {"url": HIT["url"]})],
        "meow",
        env={"FIRECRAWL_API_KEY": f"fc-{TOKEN}"},
        api={"api.firecrawl.dev/": {"success": True, "links": [HIT], "data": {"markdown": "meow"}}},
    ),
    "google-maps": Job(
        "@modelcontextprotocol/server-google-maps",
        [("maps_geocode", {"address": "cat"}), ("maps_place_details", {"place_id": "p"})],
        "Cat Street",
        env={"GOOGLE_MAPS_API_KEY": f"AIza{TOKEN}"},
        api={"maps.googleapis.com/": {"status": "OK", "results": [PLACE], "result": PLACE}},
    ),
    "github": Job(
        "@modelcontextprotocol/server-github",
        [("create_issue", ISSUE | {"title": "Cats"}), ("get_issue", ISSUE | {"issue_number": 1})],
        "Cats",
        env={"GITHUB_PERSONAL_ACCESS_TOKEN": f"ghp_{TOKEN}"},
        api={"api.github.com/": {"number": 1, "title": "Cats"}},
    ),
    "gitlab": Job(
        "@zereight/mcp-gitlab",
        [("list_issues", {"project_id": "1"}), ("list_branches", {"project_id": "1"})],
        "[]",
        env={
            "GITLAB_PERSONAL_ACCESS_TOKEN": f"glpat-{TOKEN}",
            "GITLAB_API_URL": "https://gitlab.corp.test/api/v4",
        },
        api={"gitlab.corp.test/": []},
    ),
    "sentry": Job(
        f"@sentry/mcp-server --access-token=sntryu_{TOKEN}",
        [("whoami", {}), ("find_teams", {"organizationSlug": "acme"})],
        "cats",
        api={
            "sentry.io/api/0/auth/": {"id": "1", "name": "Cat", "email": "cat@site.test"},
            "sentry.io/api/0/organizations/acme/teams/": [{"id": "1", "slug": "cats", "name": "C"}],
        },
    ),
    "supabase": Job(
        "@supabase/mcp-server-supabase --project-ref=abc",
        [("execute_sql", {"query": TABLE}), ("execute_sql", {"query": "TABLE pets"})],
        "cat",
        env={"SUPABASE_ACCESS_TOKEN": f"sbp_{TOKEN}"},
        api={
            "api.supabase.com/": [{"kind": "cat"}],
            "supabase.com/": {"data": {"schema": "type Query { cats: String }"}},
        },
        varies=UUID,
    ),
    "slack": Job(
        "@modelcontextprotocol/server-slack",
        [("slack_list_channels", {}), ("slack_post_message", {"channel_id": "C1", "text": "hi"})],
        "cats",
        env={"SLACK_BOT_TOKEN": f"xoxb-{TOKEN}", "SLACK_TEAM_ID": "T01234567"},
        api={"slack.com/": {"ok": True, "channels": [{"id": "C1", "name": "cats"}]}},
    ),
    "notion": Job(
        "@notionhq/notion-mcp-server",
        [("API-post-search", {"query": "cats"}), ("API-retrieve-a-page", {"page_id": "p"})],
        "Cats",
        env={
            "OPENAPI_MCP_HEADERS": f'{{"Authorization": "Bearer ntn_{TOKEN}", '
            '"Notion-Version": "2025-09-03"}'
        },
        api={"api.notion.com/": {"results": [HIT]}},
    ),
    "airtable": Job(
        "airtable-mcp-server",
        [
            ("create_record", {"baseId": "app1", "tableId": "tbl1", "fields": RECORD["fields"]}),
            ("list_records", {"baseId": "app1", "tableId": "tbl1"}),
        ],
        "cat",
        env={"AIRTABLE_API_KEY": f"pat123.{TOKEN}"},
        api={"api.airtable.com/": RECORD | {"records": [RECORD]}},
    ),
    "hubspot": Job(
        "@hubspot/mcp-server",
        [("hubspot-get-user-details", {}), ("hubspot-list-objects", {"objectType": "contacts"})],
        "rec1",
        env={"PRIVATE_APP_ACCESS_TOKEN": f"pat-na1-{TOKEN}"},
        api={"api.hubspot.com/": {"userId": 1, "results": [RECORD]}},
    ),
    "trello": Job(
        "@delorenj/mcp-server-trello",
        [("set_active_board", {"boardId": "b1"}), ("get_active_board_info", {})],
        "Cats",
        env={"TRELLO_API_KEY": f"key{TOKEN}", "TRELLO_TOKEN": f"ATTA{TOKEN}"},
        api={"api.trello.com/": {"id": "b1", "name": "Cats"}},
    ),
    "figma": Job(
        f"figma-developer-mcp --figma-api-key=figd_{TOKEN} --stdio",
        [("get_figma_data", {"fileKey": key}) for key in ("abc", "def")],
        "Cats",
        api={
            "api.figma.com/": {
                "name": "Cats",
                "document": {"id": "0:0", "children": []},
                **{key: {} for key in ("components", "componentSets", "styles")},
            }
        },
    ),
    "chart": Job(
        "@antv/mcp-server-chart",
        [
            (f"generate_{kind}_chart", {"data": [{"category": "cats", "value": 2}]})
            for kind in ("pie", "bar")
        ],
        "chart.png",
        api={
            "antv-studio.alipay.com/": {"success": True, "resultObj": "https://site.test/chart.png"}
        },
    ),
}
