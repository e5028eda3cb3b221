import numpy as np
import pytest

from coseg_torch.utils.record_file import RecordFile

PAYLOADS = {f"key {size}": np.random.default_rng(size).bytes(size) for size in (5, 40, 17, 1)}


@pytest.fixture
def path(tmp_path):
    for key, payload in PAYLOADS.items():
        RecordFile(tmp_path / "records").append_record(key, payload)
    return tmp_path / "records"


def count_repaired_records(path):
    """Append every record that is missing, after checking that none is wrong."""
    file = RecordFile(path)
    assert all(file.read(key) in (None, payload) for key, payload in PAYLOADS.items())
    missing = [key for key in PAYLOADS if file.read(key) is None]
    for key in missing:
        file.append_record(key, PAYLOADS[key])
    assert all(one.read(key) == payload for one in (file, RecordFile(path)) for key, payload in PAYLOADS.items())
    return len(missing)


def test_any_changed_byte_loses_one_record_at_most(path):
    original = path.read_bytes()
    for offset in range(len(original)):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 0x10]) + original[offset + 1 :])
        assert count_repaired_records(path) <= 1


def test_file_truncated_at_any_byte_is_repaired(path):
    original = path.read_bytes()
    for length in range(len(original)):
        path.write_bytes(original[:length])
        assert count_repaired_records(path) >= 1


def test_reader_follows_other_writers_and_deletion(path):
    reader = RecordFile(path)
    assert reader.read("new") is None
    RecordFile(path).append_record("new", b"first")
    assert reader.read("new") == b"first"
    path.unlink()
    assert reader.read("new") is None
    RecordFile(path).append_record("new", b"second")
    assert reader.read("new") == b"second"
