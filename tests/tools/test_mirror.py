"""Mirrors in a folder, and on an S3 server of the test's own."""

import logging
import shutil
import threading
from pathlib import Path

import fsspec
import jobs
import psutil
import pytest
from machines import wait_for

from onward import OnwardError


class Server:
    """moto, behind a door that can hold an upload open."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app

        self.moto, self.holds, self.holding = DomainDispatcherApplication(create_backend_app), None, threading.Event()

    def __call__(self, request, respond):
        if self.holds and request["REQUEST_METHOD"] == "PUT" and self.holds in request["PATH_INFO"]:
            request["wsgi.input"].read(100)
            self.holding.set()
            wait_for(lambda: not self.holds)
            respond("500 Cut short", [])
            return [b""]
        return self.moto(request, respond)


@pytest.fixture
def s3(monkeypatch):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, door := Server(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    names = {"ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in (names | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    door.files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    door.files.mkdir("bucket")
    yield door
    door.holds = None
    server.shutdown()


def test_an_empty_machine_goes_on_from_s3_after_an_upload_was_cut_short(s3):
    jobs.classifier(out="unbroken")
    jobs.crashing(jobs.classifier, at=17, mirror="s3://bucket/run")
    shutil.rmtree("run")

    def pull_the_plug():
        assert s3.holding.wait(60)
        for child in psutil.Process().children():
            if "onward.followers.follow" in child.cmdline():
                child.kill()

    s3.holds, plug = "training.safetensors", threading.Thread(target=pull_the_plug)
    plug.start()
    jobs.crashing(jobs.classifier, at=30, mirror="s3://bucket/run")
    plug.join()
    s3.holds = None
    assert "Continuing from step 15" in jobs.log()
    assert not [name for name in s3.files.find("bucket/run") if name.endswith(("21/SHA256SUMS", "28/SHA256SUMS"))]
    shutil.rmtree("run")

    jobs.classifier(mirror="s3://bucket/run", out=None)
    (run,) = Path("runs").glob("0*")
    assert jobs.log(run).count("Continuing from step 15") == 2
    jobs.assert_identical(run, "unbroken")
    s3.files.get("bucket/run", "copy", recursive=True)
    jobs.assert_identical("copy", "unbroken")
    assert len(list(Path("copy/checkpoints").iterdir())) <= 3

    with pytest.raises(OnwardError, match="mirror.*s3://no-bucket/run"):
        jobs.fit(mirror="s3://no-bucket/run", out="lost")


def test_a_damaged_checkpoint_is_passed_over_and_a_machine_that_is_behind_catches_up():
    jobs.classifier(out="unbroken")
    jobs.crashing(jobs.classifier, at=10, mirror="mirror", out="first")
    jobs.crashing(jobs.classifier, at=23, mirror="mirror", out="second")
    Path("mirror/checkpoints/step-00000021/weights.safetensors").write_bytes(b"damaged")
    jobs.classifier(mirror="mirror", out="first")
    assert "Continuing from step 15" in jobs.log("first")
    jobs.assert_identical("first", "unbroken")
    model, _ = jobs.classifier(mirror="mirror", out="third")
    assert "already finished" in jobs.log("third")
    assert model[0].weight.equal(jobs.final_state("unbroken")["weights"]["model"]["0.weight"])
    jobs.cli("export third best.safetensors --at best")


def test_a_mirror_is_never_taken_from_another():
    jobs.fit(mirror="mirror")
    before = {path: path.read_bytes() for path in Path("mirror").rglob("*.safetensors")}
    jobs.fit(out="other")
    with pytest.raises(OnwardError, match="holds another run"):
        jobs.fit(mirror="mirror", out="other", steps=20)
    with pytest.raises(OnwardError, match="another experiment"):
        jobs.fit(mirror="mirror", out="empty", seed=1)
    with pytest.raises(OnwardError, match="(?s)lr: 0.01 → 0.5.*accept=lr"):
        jobs.fit(mirror="mirror", out="empty", lr=0.5, steps=99)
    jobs.fit(mirror="its-own", out="empty", seed=1)
    with pytest.raises(OnwardError, match="no mirror, but holds"):
        jobs.fit(mirror="other", out="new")
    assert before == {path: path.read_bytes() for path in Path("mirror").rglob("*.safetensors")}

    jobs.fit(mirror="mirror", out="longer", steps=30)
    assert "Fetched step 10" in jobs.log("longer")
    with pytest.raises(OnwardError, match="steps: 30 → 10"):
        jobs.fit(mirror="mirror")
    assert jobs.rows("run")[-1]["step"] == jobs.last_checkpoint("run").meta["step"] == 10


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sftp://me:hunter2@127.0.0.1/x", "no password"),
        ("sftp://me:hunter2/x@127.0.0.1/x", "no password"),
        ("https://hunter2@127.0.0.1/x", "no password"),
        ("nonsense://x", "Give a folder"),
        ("run/copy", "lies in the run"),
    ],
)
def test_bad_urls_are_refused(url, message):
    with pytest.raises(OnwardError, match=message) as refusal:
        jobs.fit(mirror=url)
    assert "hunter2" not in str(refusal.value)
