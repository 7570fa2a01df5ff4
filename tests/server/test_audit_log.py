"""Every whole record of the audit log stays readable."""

import json
import resource
from contextlib import contextmanager

from omni.config import MonitorConfig
from omni.server.monitoring import AuditLog, Flag, Monitor

FLAG = Flag(Monitor(MonitorConfig(name="probe", layer=0, probe=""), None, None), position=0, score=0.9)


@contextmanager
def files_limited_to(num_bytes):
    """A write past the limit is cut short and then fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_line_that_does_not_fit_leaves_no_half(tmp_path, caplog):
    log = AuditLog(str(path := tmp_path / "audit.jsonl"))
    log.write(FLAG, [7], {"request_id": "before"})
    with files_limited_to(path.stat().st_size + 40):
        log.write(FLAG, [7], {"request_id": "cut"})
    log.write(FLAG, [7], {"request_id": "after"})
    assert [json.loads(line)["request_id"] for line in path.read_text().splitlines()] == ["before", "after"]
    assert '"request_id":"cut"' in caplog.text


def test_a_record_is_not_joined_to_half_a_line_that_a_crash_left(tmp_path):
    (path := tmp_path / "audit.jsonl").write_text('{"version":1,"ti')
    AuditLog(str(path)).write(FLAG, [7], {"request_id": "after"})
    half, whole = path.read_text().splitlines()
    assert (half, json.loads(whole)["request_id"]) == ('{"version":1,"ti', "after")
