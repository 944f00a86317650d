"""The arithmetic of the scores against other libraries, and scoring through the commands."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import jobs
import numpy as np
import pictures
import pytest
import torch
from torch_fidelity import feature_extractor_inceptionv3 as inception
from torch_fidelity.metric_prc import calculate_precision_recall_full
from torchmetrics.image import FrechetInceptionDistance, KernelInceptionDistance

from onward import OnwardError
from onward.generative import distances
from onward.generative.data import ImageData
from onward.generative.features import Extractor

FRECHET = "quality/frechet@resnet18.a1_in1k-32"


def frechet(a, b):
    return distances.frechet(distances.moments(a), distances.moments(b))


class Given(torch.nn.Identity):
    num_features = 24


@pytest.mark.filterwarnings("ignore:Metric")
@pytest.mark.parametrize("count", [10, 300])
def test_the_distances_are_those_of_torchmetrics_and_torch_fidelity(count):
    made, real = torch.randn(count, 24).double() @ torch.rand(24, 24).double() / 3, torch.randn(count, 24).double()
    fid, kid = FrechetInceptionDistance(Given()), KernelInceptionDistance(Given(), subsets=2, subset_size=count)
    for metric in (fid, kid):
        metric.update(made, real=False)
        metric.update(real, real=True)
    assert frechet(made, real) == pytest.approx(fid.compute().item(), rel=1e-5)
    assert distances.kid(made, real) == pytest.approx(kid.compute()[0].item(), rel=1e-6)
    assert distances.precision_and_recall(made, real) == pytest.approx(calculate_precision_recall_full(made, real))


def test_the_reference_frechet_distance():
    case = json.loads((Path(__file__).parents[1] / "stylegan/reference.json").read_bytes())["frechet_distance"]
    assert frechet(torch.tensor(case["a"]), torch.tensor(case["b"])) == pytest.approx(case["output"], rel=1e-6)


def test_kid_in_blocks_is_not_misled_by_images_sorted_by_class():
    made, real = (torch.randn(n, 8) + (torch.arange(n)[:, None] < n / 2) * 2 for n in (2500, 4000))
    assert abs(distances.kid(made, real.flip(0))) < 0.1 < 5 < distances.kid(made[:1200], real)


def test_a_score_says_what_it_is_and_real_features_are_kept_by_content(monkeypatch):  # pitfall 30
    pictures.write()
    pictures.write(13, "other")
    jobs.cli(f"train {pictures.IMM} {pictures.FEATURES} eval.path=other eval.every=4 sample.seed=5 --out run")
    scored = [row for row in jobs.rows("run") if FRECHET in row]
    assert [(row["step"], row["quality/samples"], row["quality/real"], row["quality/seed"]) for row in scored] == [
        (4, 8, 13, 5),
        (8, 8, 13, 5),
    ]
    assert "fid" not in jobs.log().lower() and "The best score" in jobs.log()

    longer = f"train {pictures.IMM} {pictures.FEATURES} eval.path=other sample.seed=5 steps=9 --out run"
    jobs.refused(f"{longer} sample.steps=1 eval.real=5", r"(?s)best.metrics.against.*best.metrics.sampler")

    real = Extractor("resnet18.a1_in1k", None, 32)(ImageData(path="other", side=8).open().decoded).double()
    np.savez("moments.npz", mu=real.mean(0), sigma=real.T.cov())
    assert json.loads(jobs.cli("eval run eval.path=null eval.statistics=moments.npz"))[FRECHET] == pytest.approx(
        scored[1][FRECHET], 1e-4
    )

    counted, describe = [], Extractor.__call__
    monkeypatch.setattr(Extractor, "__call__", lambda self, x: counted.append(len(x)) or describe(self, x))
    again = json.loads(jobs.cli(f"eval run eval.path={shutil.make_archive('copy', 'zip', 'other')}"))
    assert sum(counted) == 8 and again[FRECHET] == scored[1][FRECHET]
    Path("other/red/001.png").write_bytes(pictures.encoded(pictures.disc(99)))
    assert json.loads(jobs.cli("eval run"))[FRECHET] != again[FRECHET] and sum(counted) == 8 + 8 + 13


def test_dinov2_gives_its_class_token():
    extractor = Extractor("facebook/dinov2-small", None, 28)
    grey = torch.from_numpy(np.stack([pictures.disc(n)[None, :, :, 0] for n in (0, 0, 1)]))
    first, same, other = extractor(grey)
    assert extractor.label == "dinov2-small-28" and first.shape == (384,)
    assert (first - same).norm() < 1e-3 < (first - other).norm()


@pytest.fixture
def server(monkeypatch):
    """In place of the site that has the Inception weights."""
    Path("site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path("site").absolute())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as serving:
        threading.Thread(target=serving.serve_forever, args=[0.01], daemon=True).start()
        yield lambda name: monkeypatch.setattr(
            inception, "URL_INCEPTION_V3", f"http://127.0.0.1:{serving.server_port}/{name}"
        )
        serving.shutdown()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_fid_fetches_and_checks_its_weights_before_training_and_runs_no_code(server, monkeypatch):  # pitfall 30
    pictures.write(4)
    line = f"train {pictures.IMM} steps=1 eval.features=inception eval.side=null eval.count=4 --out run"
    server("missing-00.pth")
    jobs.refused(line, "cannot fetch FID's Inception weights.*give it as eval.weights")
    torch.save({"weight": Payload()}, "code.pth")
    jobs.refused(f"{line} eval.weights=code.pth", "running code")
    torch.save({"weight": torch.ones(1)}, "site/wrong-00000000.pth")
    jobs.refused(f"{line} eval.weights=site/wrong-00000000.pth", "is not FID's network")
    server("wrong-00000000.pth")
    jobs.refused(line, "invalid hash")
    assert not Path("ran").exists() and not Path("run").exists()

    with monkeypatch.context() as patch:  # the library's network with the weights that it starts from
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        network = inception.FeatureExtractorInceptionV3("random", ["2048"])
    torch.save(network.state_dict(), "random.pth")
    name = f"weights-{hashlib.sha256(Path('random.pth').read_bytes()).hexdigest()[:8]}.pth"
    server(Path("random.pth").rename(f"site/{name}").name)
    extractor, image = Extractor("Inception", None, None), torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8)
    assert torch.equal(extractor(image), network(image)[0]) and extractor.label == "inception"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("resnet19", None, None), "timm has no 'resnet19'"),
        (("resnet18", "gone.pt", None), "eval.weights: gone.pt is not a file"),
        (("inception", None, 64), "defined at 299"),
    ],
)
def test_what_cannot_be_an_extractor_is_refused(given, message):
    with pytest.raises(OnwardError, match=message):
        Extractor(*given)
