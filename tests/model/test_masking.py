import pytest

from pytest_threadguard.introspection.commands import program_of, shown_command
from pytest_threadguard.model import masking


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
