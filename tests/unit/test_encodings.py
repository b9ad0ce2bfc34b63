"""Files in the encodings that people have them in, and logs that were packed or cut."""

import gzip
import zlib

import pytest

from servedeck.backends.operations.draft import Draft
from servedeck.profiles.store import ProfileStore
from tests.support.rigs import FIXTURES

LOG = (FIXTURES / "cases" / "sglang_oom_graph_capture.log").read_bytes()
RUSSIAN = "Объясни простыми словами, почему небо голубое"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32", "utf-8-sig"])
def test_cyrillic_text_is_read_with_or_without_a_mark(box, encoding):
    (box.root / "p.toml").write_bytes(f'description = "{RUSSIAN * 9}"\nengine = "vllm"\n'.encode(encoding))
    assert box.json("profile", "show", "p.toml")["description"] == RUSSIAN * 9
    (box.root / "log").write_bytes((f"{RUSSIAN}\n" * 20 + LOG.decode()).encode(encoding))
    assert box.json("explain", "log")["cause"] == "oom_graph_capture"


@pytest.mark.parametrize(("name", "text"), [("launch.sh", "vllm serve /é\n"), ("engine.yaml", "model: /é\n")])
def test_a_cp1252_byte_in_a_comment_changes_nothing(box, name, text):
    (box.root / name).write_bytes("# Größe – 8 GPUs\n".encode("cp1252") + text.encode())
    assert box.json("profile", "import", "new", "--file", name, "--engine=vllm")["flags"] == {"model": "/é"}


@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("launch.sh", "vllm serve /café\n", "profile import new --file launch.sh"),
        ("e.yaml", "model: /café\n", "profile import new --file e.yaml --engine vllm"),
        ("p.toml", 'engine = "vllm"\ncwd = "/café"\n', "profile show p.toml"),
        ("p.txt", "Hi\nUn café?\n", "bench --prompts p.txt"),
        ("config/servedeck/config.toml", 'on_ready = "café"\n', "status"),
    ],
)
def test_a_value_in_a_code_page_is_refused_and_not_guessed(box, name, text, command):
    box.write(name, "").write_bytes(text.encode("cp1252"))
    assert "not UTF-8" in box.run(*command.split(), status=2).stderr


def test_a_save_keeps_a_cp1252_comment(tmp_path):
    original = '# Größe\nengine = "vllm"\n[env]\nA = 0x10\n'.encode("cp1252")
    (tmp_path / "p.toml").write_bytes(original)
    store = ProfileStore(tmp_path)
    Draft.of_file(store.load("p"), edits=["env.B=1.10"]).save(store)
    assert (tmp_path / "p.toml").read_bytes() == original + b'B = "1.10"\n'


def test_a_cut_off_gzip_gives_what_it_has_and_says_so(box):
    packer = zlib.compressobj(wbits=31)
    packed = packer.compress(LOG[: LOG.index(b"Load weight end")]) + packer.flush(zlib.Z_SYNC_FLUSH)
    (box.root / "log.gz").write_bytes(packed)
    with (box.root / "log.gz").open("rb") as file:
        report = box.json("explain", "-", stdin=file)
    assert report["phase"] == "weights"
    assert "cut off" in report["hints"][0]
    assert "cut off" in box.run("explain", "log.gz").stdout
    (box.root / "log.gz").write_bytes(packed[:12])
    assert "cut off" in box.run("explain", "log.gz", status=2).stderr


def test_gzip_in_several_members_is_whole_and_a_damaged_one_says_so(box):
    (box.root / "log").write_bytes(LOG)
    (box.root / "log.gz").write_bytes(gzip.compress(LOG[:1]) + gzip.compress(LOG[1:]))
    assert box.json("explain", "log.gz") == box.json("explain", "log")
    (box.root / "log.gz").write_bytes(gzip.compress(LOG) + b"appended later")
    report = box.json("explain", "log.gz")
    assert report["cause"] == "oom_graph_capture"
    assert "damaged" in report["hints"][0]


@pytest.mark.parametrize("padding", [(1 << 20) - 1, 2 << 20], ids=["across two chunks", "after ASCII"])
def test_utf_8_late_in_a_log_is_read(box, padding):
    start = b"\nserver_args=ServerArgs(model_path='"
    (box.root / "log").write_bytes(start.rjust(padding, b".") + "模型', tp_size=1)\n".encode())
    assert box.json("explain", "log")["flags"]["model_path"] == "模型"


def test_status_loads_the_detector_only_for_a_config_which_may_be_utf_16(box):
    assert "chardet" not in box.run("status", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    box.write("config/servedeck/config.toml", "").write_text("[nodes.local]\n", encoding="utf-16")
    assert box.json("status")["nodes"][0]["name"] == "local"
