import json
import pkgutil
import sys
from zipfile import ZipFile

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from sklearn import config_context
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

import coalscope
from coalscope import GLCM, PairwiseSVC, load, model_files, save
from coalscope._utils.hashing import hash_object
from coalscope.metrics import macro_f
from coalscope.model_files import fast_reader, portable, stored_types

RNG = np.random.default_rng(0)
X = np.uint8([RNG.integers(1, top, (48, 48)) for top in [60, 140, 250] * 6])
Y = np.array(["丝质体", "macrinite", "micrinite"] * 6)
PIPELINE = make_pipeline(GLCM(), PairwiseSVC({"C": [1, 4], "gamma": [0.5]}, cv=2))


def search(**options):
    return GridSearchCV(PIPELINE, {"glcm__levels": range(8, 10)}, **{"cv": 2, **options})


MODELS = {
    "pipeline": lambda: PIPELINE,
    "pandas output": lambda: clone(PIPELINE).set_output(transform="pandas"),
    "mfdfa": lambda: make_pipeline(coalscope.MFDFA2D(), SVC()),
    "maceral": lambda: coalscope.MaceralClassifier(random_state=0),
    "calibrated": lambda: make_pipeline(GLCM(), CalibratedClassifierCV(SVC(), cv=2)),
    "search": search,
    "search with a splitter": lambda: search(cv=StratifiedKFold(2), scoring="f1_macro"),
    "search with scorers": lambda: search(
        scoring={"f": make_scorer(macro_f), "a": "accuracy"}, refit="f"
    ),
}


class Doubler(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return 2 * X


class Pointwise(nnx.Module):
    def __init__(self, channels, outputs, *, rngs):
        self.linear = nnx.Linear(channels, outputs, rngs=rngs)

    def __call__(self, x):
        return self.linear(x)


@pytest.fixture
def path(tmp_path):
    save(GLCM().fit(X), tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("name", MODELS)
def test_load_restores_the_saved_model(name, path):
    model = clone(MODELS[name]()).fit(X, Y)
    save(model, path)
    loaded = load(path)
    for method in ("predict", "predict_proba", "decision_function"):
        if hasattr(model, method):
            np.testing.assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    assert loaded.score(X, Y) == model.score(X, Y)
    with ZipFile(path) as members:
        header = json.loads(members.read("coalscope.json"))
    assert (header["format"], header["classes"]) == (3, sorted(set(Y)))


def test_load_rebuilds_a_named_network(path):
    options = {"widths": (4, 4), "max_steps": 1, "crop_size": 32, "optimizer": "adam"}
    model = coalscope.CokeNetSegmenter("unet", **options).fit(X[:3], X[:3] > 100)
    save(model, path)
    np.testing.assert_array_equal(load(path).predict_proba(X[:1]), model.predict_proba(X[:1]))


@pytest.mark.parametrize("ready_made", [False, True])
def test_load_requires_a_custom_network(ready_made, path):
    network = Pointwise(1, 1, rngs=nnx.Rngs(0)) if ready_made else Pointwise
    segmenter = coalscope.CokeNetSegmenter(network, max_steps=2, crop_size=32, optimizer="adam")
    model = make_pipeline(segmenter).fit(X[:3], X[:3] > 100)
    save(model, path)
    assert segmenter.network is network
    with pytest.raises(ValueError, match=r"Pointwise.*network=\.\.\."):
        load(path)
    loaded = load(path, network=network)
    np.testing.assert_array_equal(loaded.predict_proba(X[:1]), model.predict_proba(X[:1]))


def test_paths_and_jax_arrays_are_stored_portably(path):
    save(coalscope.CokeNetSegmenter(checkpoint=path, focal_alpha=jnp.ones(2)), path)
    loaded = load(path)
    assert (loaded.checkpoint, type(loaded.focal_alpha)) == (str(path), np.ndarray)


def test_users_type_must_be_trusted_on_both_sides(path):
    save(Doubler(), path, trusted=[Doubler])
    with pytest.raises(ValueError, match=r"Doubler.*trusted="):
        load(path)
    assert load(path, trusted=[Doubler]).transform(2) == 4


@pytest.mark.parametrize(
    "model", [Doubler(), FunctionTransformer(lambda X: X), PairwiseSVC(cv=(x for x in []))]
)
def test_refused_save_keeps_the_earlier_file(model, path):
    before = path.read_bytes()
    with pytest.raises(ValueError, match="would not load"):
        save(model, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[:-5],
        lambda b: b.replace(b"levels", b"revels"),
    ],
)
def test_damaged_file_is_named(damage, path):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"model is not a coalscope model.*truncated"):
        load(path)


def test_newer_file_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_files, "FORMAT_VERSION", 4)
        save(GLCM(), path)
    with pytest.raises(ValueError, match=r"version 4, newer.*Upgrade"):
        load(path)


def test_swapped_arguments_are_refused(path):
    with pytest.raises(TypeError, match="an estimator and then a path"):
        save(path, GLCM())


def test_trusted_names_resolve_to_their_definitions():
    for name in stored_types.list_trusted_names([]):
        if name.startswith("coalscope"):
            assert portable.get_qualified_name(pkgutil.resolve_name(name)) == name


def test_file_stores_no_coalscope_module_path(path):
    save(clone(PIPELINE).fit(X, Y), path)
    with ZipFile(path) as members:
        schema = members.read("schema.json").decode()
    assert '"GLCM"' in schema and "coalscope." not in schema


def test_request_for_groups_is_saved(path):
    with config_context(enable_metadata_routing=True):
        save(PairwiseSVC().set_fit_request(groups=True), path)
        assert load(path).get_metadata_routing().fit.requests == {"groups": True}


def test_fast_reader_matches_skops(segmenter, path, monkeypatch):
    for model in segmenter, coalscope.MaceralClassifier().fit(X, Y):
        save(model, path)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "skops.io", None)
            quickly = load(path)
        with monkeypatch.context() as patch:
            patch.setattr(fast_reader, "_PROTOCOL", None)
            assert hash_object(quickly) == hash_object(load(path)) == hash_object(model)
