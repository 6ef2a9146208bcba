import json
from subprocess import CalledProcessError, TimeoutExpired
from urllib.parse import quote

import pytest
from sample_findings import finding

from pytest_threadguard.introspection.commands import program_of, shown_command
from pytest_threadguard.model import masking
from pytest_threadguard.model.findings import Note


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["app", "--password=s3 cr3t", "--port", "80"], "app --password=*** --port 80"),
        (["app", "--pin-token", "1234"], "app --pin-token ***"),
        (["env", "DB_PASSWORD=s3cr3t", "PORT=80", "app"], "env DB_PASSWORD=*** PORT=80 app"),
        (["psql", "postgres://me:s3cr3t@db/x"], "psql ***"),
        (["sh", "-c", "exec app -k swordfish -v && sleep 8 &"], "sh -c 'exec app -k *** -v && sleep 8 &'"),
        (["curl", "-H", "Authorization: Bearer s3cr3t"], "curl -H ***"),
        (["mysql", "-uroot", "-pswordfish"], "mysql -u*** -p***"),
        (["htpasswd", "-b", __file__, "ann", "swordfish"], f"htpasswd -b {__file__} *** ***"),
        (["python3", "-m", "http.server", "-b", "127.0.0.1"], "python3 -m http.server -b 127.0.0.1"),
        (["node", "src/app.js", "/no/such/s3cr3t"], "node src/app.js ***"),
        (["worker: ann swordfish"], "worker: *** ***"),
    ],
)
def test_a_command_shows_only_what_is_evidently_harmless(command, shown):
    assert shown_command(command).text == shown


def test_a_line_for_a_shell_is_read_word_by_word():
    line = ["API_TOKEN='Bearer x' /usr/bin/python3.12 -W error | tee hunter22"]
    text, secrets = shown_command(line, is_line=True)
    assert text == "API_TOKEN=*** /usr/bin/python3.12 -W *** | tee ***"
    assert secrets == ["Bearer x", "hunter22"]
    assert program_of(line, is_line=True) == "python"


@pytest.mark.parametrize(
    "text",
    [
        "refused: https://shop.invalid/?page=2&api_key=swordfish",
        "cannot connect with user=shop password=swordfish",
        "bad headers {'Authorization': 'Basic swordfish'}",
        "bad header X-Api-Key: swordfish",
        "Command '['redis-cli', '-a', 'swordfish']' returned 1",
        "Command '['curl', '-u', 'shop:swordfish']' returned 1",
        "amqp://guest:swordfish@broker",
        "Config(host='db', client_secret='swordfish')",
        "-----BEGIN PRIVATE KEY-----\nswordfish\n-----END PRIVATE KEY-----",
    ],
)
def test_prose_loses_its_secret_and_nothing_else(text):
    assert masking.masked_prose(text).strip() == text.replace("swordfish\n", "***").replace("swordfish", "***")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["dump", "-u", "root", "-pswordfish"], "['dump', ***]"),
        (("dump", "swordfish"), "('dump', ***)"),
        ("dump -a swordfish | gzip", "dump ***"),
        ("PG=swordfish dump", "***"),
        ("dump -a 'swordfish' -v", "dump ***"),
        (["dump"], "['dump']"),
    ],
)
def test_the_error_of_a_child_shows_only_its_program(command, shown):
    for error in CalledProcessError(1, command), CalledProcessError(-15, command), TimeoutExpired(command, 5):
        expected = f"backup failed: {error}".replace(str(command), shown)
        assert masking.masked_prose(f"backup failed: {error}") == masking.masked_line(expected) == expected


@pytest.mark.parametrize(
    "text",
    ["-----BEGIN RSA PRIVATE KEY-----\nswordfish\nswordfish", str(CalledProcessError(1, "cd /\ndump -a swordfish\n"))],
)
def test_a_secret_of_several_lines_is_hidden_in_a_finding(text):
    masked = masking.masked_finding(finding(notes=(Note("raised", tuple(text.splitlines())),)), ())
    assert "swordfish" not in repr(masked)


@pytest.mark.parametrize("text", ["{'Cookie': 'id=swordfish; b=swordfish'}", "Set-Cookie: id=swordfish"])
def test_a_cookie_is_hidden(text):
    assert "swordfish" not in masking.masked_prose(text)


@pytest.mark.parametrize(
    "text", ["InvalidToken: it has expired", "tests/test_auth.py::test_login", "auth.py:12 in login", "max_tokens=5"]
)
def test_prose_without_a_secret_stays(text):
    assert masking.masked_prose(text) == text


def test_the_value_of_a_secret_variable_is_hidden_but_not_in_a_path(monkeypatch):
    variables = {("DB_PASSWORD", "postgres"), (b"STRIPE_KEY", b"violet-71"), ("AUTH_ON", "true"), ("PWD", "/home/me")}
    monkeypatch.setattr(masking, "VARIABLES", variables)
    masking._secret_values.cache_clear()
    assert masking.masked_prose("no postgres, xviolet-71x: true /home/me") == "no ***, x***x: true /home/me"
    assert masking.masked_line("tests/postgres/a.py:3 f(token=token, pw=b'x', 'postgres')") == (
        "tests/postgres/a.py:3 f(token=token, pw=b'***', '***')"
    )
    masking._secret_values.cache_clear()


@pytest.fixture
def set_variable(monkeypatch):
    masking._secret_values.cache_clear()
    yield lambda name, value: monkeypatch.setattr(masking, "VARIABLES", {(name, value)})
    masking._secret_values.cache_clear()


@pytest.mark.parametrize("name", ["AWS_SECRET_ACCESS_KEY", "DBPASS", "DBPWD", "ROOTPW", "MASTERKEY", "GH_PAT"])
@pytest.mark.parametrize("value", ["/Zqx9/K7MDENG", "~Zqx9K7", "Zqx9\\back", "Zqx9'é\" x"])
def test_a_variables_value_is_hidden_however_it_is_spelt(set_variable, name, value):
    set_variable(name, value)
    for text in value, repr(value), repr(KeyError(repr(value))), repr(value.encode()), json.dumps(value), quote(value):
        assert "Zqx9" not in masking.masked_prose(f"refused {text}")


@pytest.mark.parametrize(
    ("name", "value"), [("CREDENTIALS", __file__), ("TOKEN_FILE", "/no/such"), ("PROXY_BYPASS", "db.invalid")]
)
def test_a_path_or_a_setting_is_no_secret(set_variable, name, value):
    set_variable(name, value)
    assert masking.masked_prose(value) == value


@pytest.mark.parametrize("password", ["Zqx9ur/l", "Zqx9@a", "/Zq/x9@a"])
def test_a_urls_password_may_hold_a_slash_or_an_at_sign(set_variable, password):
    harmless = "http://db:80/me@x http://[::1]:80/@me"
    assert masking.masked_prose(f"pg://u:{password}@db/a@b {harmless}") == f"pg://u:***@db/a@b {harmless}"
    set_variable("DATABASE_URL", f"pg://u:{password}@db/x")
    masking._secret_values.cache_clear()
    assert masking.masked_prose(f"refused {password}") == "refused ***"


def test_no_report_file_has_a_secret_parameter(suite, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "Zqx9token")
    monkeypatch.setenv("OTHER_TOKEN", "Zqx9other")
    source = """
        import os

        @pytest.mark.parametrize("value", [os.environ["API_TOKEN"], os.environ["OTHER_TOKEN"]])
        def test_a(value): leak()
    """
    outcome = suite(source, "--threadguard-html=report.html", "-k", "not other")
    assert outcome.blamed() == [("thread", "test_a[***]")]
    assert outcome.report["checked"]["left_out"][0]["tests"] == ["test_it.py::test_a[***?]"]
    assert "Zqx9" not in json.dumps(outcome.report) + (suite.path / "report.html").read_text(encoding="utf-8")
