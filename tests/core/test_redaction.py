"""Credentials are removed from logged and stored text, and other text is unchanged."""

import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orca_core import OrcaError


def format_error(text):
    return str(OrcaError(text))


@pytest.mark.parametrize(
    "template",
    [
        "key={}",
        "request failed: key={} was rejected",
        "https://example.com/v1/maps?key={}&q=berlin",
        "https://example.com/f?sv=2024&sig={}&sp=r",
        "Endpoint=sb://example.com/;SharedAccessKey={};EntityPath=orders",
        "Server=db;UID=me;PWD={};Database=lake",
        "Server=db;Key={};Database=lake",
        "MYSQL_PWD={} mysql",
        "DB_PASS={} psql",
        "OPENAI_KEY={}",
        "passwd={} passphrase={}",
        "Client(key={}, retries=3)",
        "Authorization: Basic {}",
        "Proxy-Authorization: Token {}",
        "{{'Authorization': 'Basic {}'}}",
        "X-Api-Key: {}",
        "X-Auth-Token: {}",
        "fs.azure.account.key={}",
    ],
)
def test_only_the_credential_is_replaced(template):
    assert format_error(template.format("hunter2", "hunter2")) == template.format("***", "***")


@pytest.mark.parametrize(
    "text",
    [
        "PWD={a;b}}hunter2};UID=me",
        'password="a\\"hunter2"',
        "password='truncated hunter2",
        "Client(key='hunter2')",
        "https://example.com/run?key=hunter2",
        "Cookie: theme=dark; session=hunter2",
        "https://hunter2hunter2hunter2@example.com/repository",
        "-----BEGIN RSA PRIVATE KEY-----\nabc\nhunter2\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_quoted_and_unnamed_credentials_are_removed(text):
    assert "hunter2" not in format_error(text)
    assert format_error(format_error(text)) == format_error(text)


@given(st.from_regex(r"[a-z]{1,12}:[ -~]{1,30}", fullmatch=True))
def test_basic_credentials_are_removed_outside_a_header(credentials):
    encoded = base64.b64encode(credentials.encode()).decode()
    assert format_error(f"sent Basic {encoded} twice") == "sent Basic *** twice"


@pytest.mark.parametrize(
    "text",
    [
        "Pass lake.run(key=...) to resume it.",
        'lake.run("nightly", key="batch-7")',
        "Give the run a key= or a partition=.",
        "partition key=berlin",
        "key=2024-01-01 has no rows",
        "partition_key=berlin primary_key=id io_manager_key=lake PARTITION_KEY=a monkey=1",
        "sorted(rows, key=lambda row: row.id), max(names, key=len)",
        "s3://bucket/t/data/key=a/sig=b/00001.parquet",
        "abfss://container@account.example.com/t",
        "Basic authentication failed. Basic usage is in the README.",
        "Authorization: denied",
        "KeyError: {'key': 'berlin'}",
        "bypass=true",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert format_error(text) == text


@pytest.mark.parametrize(
    "unit", ["a", " ", "://a", "://a:", "(key=a(", "pwd={", "Basic ", "sig='\\"]
)
def test_long_repetitive_text_is_redacted_to_its_end(unit):
    assert format_error(unit * 20_000 + "\npassword=hunter2").endswith("\npassword=***")
