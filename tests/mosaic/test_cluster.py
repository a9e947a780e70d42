import os
import signal

import joblib
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from coalscope import GLCM, io, workflows
from coalscope.mosaic import segment_array, segment_files

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(
            n_workers=2,
            processes=True,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def create_worker_killer(flag):
    """Return a function that kills the first worker process to call it."""

    def kill_worker(value=None):
        try:
            flag.touch(exist_ok=False)
        except FileExistsError:
            return value
        os.kill(os.getpid(), signal.SIGKILL)

    return kill_worker


@pytest.mark.parametrize("block_size", [50, 128, 4096])
def test_segment_array_matches_predict(segmenter, image, labels, block_size):
    lazy = segment_array(segmenter, da.from_array(image, (70, 90, 1)), block_size=block_size)
    assert (lazy.shape, lazy.dtype) == (labels.shape, labels.dtype)
    assert_array_equal(lazy.compute(scheduler="synchronous"), labels)


# Before the tests that kill a worker: with only one left, joblib would not use the cluster.
def test_grid_search_on_cluster_matches_local_scores(client, image):
    noise = np.random.default_rng(0).integers(0, 256, (6, 32, 32), dtype=np.uint8)
    X, y = [*noise, *(image[:32, 32 * i : 32 * i + 32, 0] for i in range(6))], [0] * 6 + [1] * 6
    search = GridSearchCV(make_pipeline(GLCM(), SVC()), {"svc__gamma": [1e-3, 1e6]}, cv=2)
    local_scores = search.fit(X, y).cv_results_["mean_test_score"]
    tasks_before = client.cluster.scheduler.n_tasks
    with joblib.parallel_config(backend="dask"):
        cluster_scores = search.set_params(n_jobs=-1).fit(X, y).cv_results_["mean_test_score"]
    assert_array_equal(cluster_scores, local_scores)
    assert client.cluster.scheduler.n_tasks > tasks_before


def test_segment_array_recovers_from_killed_worker(client, segmenter, image, labels, tmp_path):
    pixels = da.from_array(image, (70, 90, 3))
    pixels = pixels.map_blocks(create_worker_killer(tmp_path / "died"), meta=image[:0, :0, :0])
    assert_array_equal(segment_array(segmenter, pixels, block_size=128).compute(), labels)
    assert (tmp_path / "died").exists()


def test_segment_files_recovers_from_worker_killed_while_writing(
    client, segmenter, image, labels, tmp_path
):
    kill_worker = create_worker_killer(tmp_path / "died")

    class CrashingSegmenter(type(segmenter)):
        def get_model(self):
            model = super().get_model()
            predictor = model.create_predictor()
            predict_blocks = predictor.predict_blocks
            # By this call, the partial output file exists.
            predictor.predict_blocks = lambda *arguments: (
                kill_worker() or predict_blocks(*arguments)
            )
            vars(model)["create_predictor"] = lambda: predictor
            return model

    crashing_segmenter = CrashingSegmenter()
    vars(crashing_segmenter).update(vars(segmenter))
    for name in "abc":
        tifffile.imwrite(tmp_path / f"{name}.ome.tif", image, tile=(64, 64))
    targets = segment_files(crashing_segmenter, tmp_path, tmp_path / "out", client)
    assert (tmp_path / "died").exists()
    assert [path.name for path in targets] == [f"{name}_labels.ome.tif" for name in "abc"]
    assert sorted(
        path for path in (tmp_path / "out").iterdir() if path.name != ".segment.lock"
    ) == [*targets, *(tmp_path / "out" / name for name in ("segment.jsonl", "uncertainty"))]
    assert_array_equal(io.read_masks(targets), [labels] * 3)
    result = workflows.segment(crashing_segmenter, tmp_path, tmp_path / "out")
    assert (len(result.kept), result.done, result.failed) == (3, [], [])


def test_segment_files_continues_after_invalid_file(client, segmenter, image, tmp_path):
    (tmp_path / "bad.tif").touch()
    tifffile.imwrite(tmp_path / "good.tif", image)
    with pytest.raises(ExceptionGroup, match="bad_labels") as caught:
        segment_files(segmenter, io.list_images(tmp_path), tmp_path / "out", client)
    assert caught.group_contains(ValueError, match=r"bad\.tif is empty")
    assert [path.name for path in (tmp_path / "out").glob("*.tif*")] == ["good_labels.ome.tif"]
