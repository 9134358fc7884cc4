"""How entries of `allow` are spelt, and which addresses they let through."""

import socket

import pytest

from flowsim.patching.allowed import AllowList, parse_entry, same_address


@pytest.mark.parametrize(
    ("entry", "spelt"),
    [
        ("db", "db:*"),
        ("DB.Example.:*", "db.example:*"),
        ("db:05432", "db:5432"),
        ("127.0.0.1", "localhost:*"),
        ("::1", "localhost:*"),
        ("[::1]:5432", "localhost:5432"),
        ("[::ffff:127.0.0.1]:1", "localhost:1"),
        ("2001:DB8:0::1", "[2001:db8::1]:*"),
        ("[2001:db8::1]", "[2001:db8::1]:*"),
        ("[2001:db8::1]:443", "[2001:db8::1]:443"),
        ("/run/db:1", "/run/db:1"),
        ("subprocess", "subprocess"),
    ],
)
def test_an_entry_has_one_spelling(entry, spelt):
    assert parse_entry(entry) == parse_entry(spelt) == spelt


@pytest.mark.parametrize(
    "entry",
    ["", "*", "*:80", "5432", ":5432", "db:", "db:x", "db:65536", "pg://db:1", "a@db", "a b"],
)
def test_a_badly_written_entry_is_refused(entry):
    with pytest.raises(ValueError, match="write HOST:PORT"):
        parse_entry(entry)


def test_a_host_allows_each_of_its_ports_and_no_other_host(monkeypatch):
    answers = {"db": "192.0.2.1", "api": "192.0.2.2"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, _: [(0, 0, 0, "", (answers[name], 0))])
    allowed = AllowList(["db", "api:443"])
    asked = [("db", 1), ("192.0.2.1", 2), ("192.0.2.2", 443), ("api", 80), ("db2", 1), ("::1", 1)]
    found = [allowed.entry_for(same_address(*address)) for address in asked]
    assert found == ["db:*", "db:*", "api:443", None, None, None]
    assert not allowed.names("db:1")
    assert allowed.has_host("API")
    assert not allowed.has_host("ap")
    allowed.add("127.0.0.1:1")
    assert allowed.entry_for(same_address("::1", 1)) == "localhost:1"
