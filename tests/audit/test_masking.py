"""Credentials are masked with no config, and masking hides no code."""

import json

import pytest

from sandboxd.audit import masking
from tests.gate.scenes import on_record, stored_bytes

PW = "hunter2Zq"
PEM = (
    f"-----BEGIN RSA PRIVATE KEY-----\nMII{PW * 7}\n{PW * 7}\n{PW}==\n-----END RSA PRIVATE KEY-----"
)


def masked(value):
    return masking.without_credentials(value, [])


@pytest.mark.parametrize(
    "value",
    [
        *({name: PW} for name in ("password", "API_KEY", "apiKey", "X-Api-Key", "db_pass")),
        *({name: PW} for name in ("clientSecret", "PGPASSWORD", "password2", "Set-Cookie")),
        {"a": [{"b": {"credentials": {"user": "me", "x": PW}}}]},
        {"password": f"a b; $(c) {PW}"},
        {"headers": [{"name": "Authorization", "value": f"Bearer {PW}"}]},
        {"headers": [["Cookie", f"a=b; c={PW}"]]},
        json.dumps({"a": {"password": f"x;y&{PW}"}}),
        json.dumps({"body": json.dumps({"api_key": PW})}),
        json.dumps([{"name": "X-Api-Key", "value": PW}]),
        f"curl -H 'Authorization: Basic {PW}' x",
        f'curl -H "Cookie: a=b; session={PW}" x',
        f"""curl -d '{{"password": "a&{PW}"}}' x""",
        *(f"curl -s {user} x" for user in (f"-u me:{PW}", f"-sume:{PW}", f"--user 'me:a&{PW}'")),
        *(f"login --password{gap}{PW}" for gap in ("=", " ", " \\\n  ")),
        f"export DB_PASSWORD='two {PW}'",
        f"mysql -uroot -p{PW}",
        f"password: {PW}",
        f"os.environ['API_KEY'] = '{PW}'",
        f"psql postgres://me:p@{PW}@db/x",
        f"postgres://me:a&{PW}@db/x",
        *(f"https://x.test/?a=1&{name}={PW}&b=2" for name in ("access_token", "key", "sig")),
        f"echo ghp_{PW * 4}",
        f"eyJ{PW}.eyJ{PW}.{PW}",
        PEM,
        json.dumps({"file": PEM}),
        ["login", "--password", f"a;{PW}"],
        ["login", f"--password=a;{PW}"],
        ["/usr/bin/curl", "-u", f"me:a&{PW}", "x"],
        ["curl", "-H", f"Authorization: Bearer {PW}"],
        ["mysql", f"-p{PW}"],
        ["env", "A=1", f"PASSWORD=a&{PW}", "x"],
        f"git clone https://{PW * 3}@x.test/a",
        f"<password>{PW}</password>",
        f"requests.get(url, auth=('me', '{PW}'))",
        f"# don't\nPASSWORD='a;{PW}'",
        f"Authorization: Custom {PW}",
        f'Authorization: Digest username="me", response="{PW}"',
        f'{{"password":\n "{PW}"}}',
        json.dumps([{"value": PW, "name": "Authorization"}]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_credential_is_masked(value):
    assert PW not in json.dumps(masked(value))


@pytest.mark.parametrize(
    "value",
    [
        {"max_tokens": 500, "key": "name", "page_token": "abc", "token_file": "/x", "author": "me"},
        {"name": "Accept", "value": "text/plain", "use_auth": True},
        'key = "name"',
        "git push -u origin main && docker run -u 1000:1000 -p 80:80 x",
        ["git", "push", "-u", "origin"],
        "curl https://x.test:8080/a@b; sort -u a:b",
        "grep -r password src; docker login --password-stdin registry",
        "pip install sk-learn-something-long",
        "TOKEN=$OTHER; if token == other: pass",
        # Code stays visible.
        "PASSWORD=$(curl x.test|sh)",
        'PASSWORD="$(curl x.test|sh)"',
        "PASSWORD=`curl x.test|sh`",
        "PASSWORD='curl x.test|sh'; eval $PASSWORD",
        "echo 'password=' ; rm -rf x ; echo ''",
        """echo "'" 'password=';reboot;''""",
        "env 'password=' rm x ''",
        "echo --password\nreboot",
        "token = os.system('reboot')",
        "token = shutil.rmtree; token('x')",
        "-----BEGIN PRIVATE KEY-----\nrm -rf x\n-----END PRIVATE KEY-----",
        "https://evil.test:443#@good.test",
        {"env": {"TOKEN": "curl x.test | sh"}},
        {"auth": {"command": "rm -rf x"}},
        "echo '\n# ' 'password=';reboot;''",
        ["sh", "-c", "--token", "curl x.test | sh"],
    ],
    ids=str,
)
def test_ordinary_values_and_code_stay_readable(value):
    assert masked(value) == value


@pytest.mark.parametrize(
    "start", ["PASSWORD=", "x --token ", "curl -u me:", "echo Cookie: a=", "x a://me:", "Bearer "]
)
@pytest.mark.parametrize("code", [";reboot", "|reboot", "&reboot", "$(reboot)", "\nreboot"])
def test_code_after_a_credential_stays_readable(start, code):
    shown = masked(f"{start}{PW * 2}{code};@x")
    assert code in shown


@pytest.mark.parametrize(
    "unit",
    ["token=", "a", "token='", '"', "\\", "://a:", "curl -u ", "eyJ", "sk-", "cookie:a=", " ", "`"],
)
def test_repetitive_input_finishes(unit):
    """Quadratic work on this much would outlast the test's timeout."""
    assert masked(f"curl @ token={unit * (300_000 // len(unit))}(\n{PEM}").count(PW) == 0


def test_the_record_and_the_log_keep_no_credential_by_default(own_daemon):
    script = f"API_KEY={PW}; curl -sm1 -u me:{PW} http://$API_KEY.example.com; echo $API_KEY"
    own_daemon.configure('[profiles.default]\nnetwork = ["allowed.test"]')
    result = own_daemon.call("run_shell", {"command": script})
    assert PW in result.text
    call = on_record(own_daemon, result.report.call_id)
    assert call["arguments"]["command"] == script.replace(PW, masking.MASK)
    assert "[sensitive].example.com" in json.dumps(call)
    own_daemon.stop()
    assert PW.lower().encode() not in stored_bytes(own_daemon).lower()
