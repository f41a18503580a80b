"""Which Ray a process joins. No Ray starts here."""

import os
import tempfile
from types import SimpleNamespace

import pytest
import ray

import dataflow as df
from workers.cluster import connection, private_ray


@pytest.fixture(autouse=True)
def unjoined(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(connection, "_joined", lambda: False)
    for name in "_joining", "_address_given", "_private_address":
        monkeypatch.setattr(connection, name, None)


def pretend_joined(monkeypatch, address):
    monkeypatch.setattr(connection, "_joined", lambda: True)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(gcs_address=address))


@pytest.mark.parametrize(("error", "tries"), [(private_ray.TooSlow, 2), (OSError, 1)])
def test_only_a_slow_start_is_tried_again(error, tries, monkeypatch):
    def start():
        started.append(error)
        raise error("the cause")

    started = []
    monkeypatch.setattr(private_ray, "start", start)
    with pytest.raises(df.errors.UnavailableError, match="private Ray: the cause"):
        connection.join(None)
    assert len(started) == tries


def test_a_cluster_is_not_quietly_replaced_by_the_private_ray(monkeypatch):
    pretend_joined(monkeypatch, "127.0.0.1:5")
    monkeypatch.setattr(connection, "_private_address", "127.0.0.1:5")
    assert not connection.join_if_shared(None)
    with pytest.raises(ValueError, match=r"private Ray at 127\.0\.0\.1:5.*'auto'"):
        connection.join("auto")


def test_the_users_own_ray_is_known_by_any_name(monkeypatch):
    pretend_joined(monkeypatch, "127.0.0.2:5")
    assert all(map(connection.join_if_shared, (None, "auto", "127.0.0.2:5", "127.2:5")))
    with pytest.raises(ValueError, match=r"at 127\.0\.0\.2:5, so .* at 127\.0\.0\.2:6"):
        connection.join("127.0.0.2:6")


def test_a_token_of_the_users_is_kept_and_otherwise_one_is_made(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    private_ray._ensure_token()
    made = os.environ["RAY_AUTH_TOKEN"]
    private_ray._ensure_token()
    assert os.environ.pop("RAY_AUTH_TOKEN") == made and len(made) == 64
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("theirs")
    private_ray._ensure_token()
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_rays_folder_is_closed_and_short_enough_for_sockets(monkeypatch, tmp_path):
    (long := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    folder = private_ray._new_folder()
    mode = os.stat(folder).st_mode
    os.rmdir(folder)
    rest = "/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store"
    assert len(folder + rest) <= 103 and not mode & 0o077
