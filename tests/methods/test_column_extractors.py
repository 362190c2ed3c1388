"""Tables whose text and image columns have extractors of their own."""

import io
import json
import pickle

import dask.dataframe as dd
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
from helpers import assert_close
from onnx import helper
from PIL import Image
from sklearn.base import clone
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

import delm
from delm.cli import commands
from delm.layers import HashedText, networks


def png(colour, size):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def camera(tmp_path):
    """A network whose features are an image's mean colour."""
    pixels = helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, ["n", 3, 4, 4])
    nodes = [helper.make_node("Relu", ["pixels"], ["out"])]
    graph = helper.make_graph(nodes, "camera", [pixels], [onnx.ValueInfoProto(name="out")])
    (folder := tmp_path / "camera").mkdir()
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")
    (folder / "preprocessor_config.json").write_text('{"size": 4}')
    return folder


def claims(n_rows, seed=0):
    """The cost needs the remark, the photo, the amount and the region."""
    rng = np.random.default_rng(seed)
    is_late, red = rng.random(n_rows) < 0.5, rng.integers(256, size=n_rows)
    rows = pd.DataFrame(
        {
            "remark": [f"parcel {i} was {'late' if v else 'fine'}" for i, v in enumerate(is_late)],
            "amount": rng.normal(size=n_rows),
            "photo": [png((value, 9, 9), (5 + value % 3, 6)) for value in red.tolist()],
            "region": rng.choice(["north", "south"], n_rows),
        }
    )
    return rows.assign(
        cost=2 * is_late + red / 80 + 2 * rows.amount.abs() + 2 * (rows.region == "north")
    )


def extractors(camera):
    return {"remark": delm.TextFeatures(128), "photo": delm.PretrainedFeatures(camera)}


def test_text_features_are_damped_counts_of_words_and_of_character_runs():
    texts = ["The cat sat on the cat", "größer als \ud83d", None, ""]
    clean, expected = [texts[0], "größer als ?", "", ""], 0
    for analyzer, lengths in [("word", (1, 2)), ("char_wb", (3, 5))]:
        hashing = HashingVectorizer(
            n_features=50, analyzer=analyzer, ngram_range=lengths, norm=None
        )
        expected += normalize(np.arcsinh(hashing.transform(clean).toarray()))
    assert_close(delm.TextFeatures(50).fit_transform(texts), expected, 1e-6)


@pytest.mark.parametrize("kind", [delm.ELMRegressor, delm.MLMOELMRegressor])
def test_one_model_learns_from_every_column_and_is_served(kind, camera, tmp_path):
    rows, new = claims(800), claims(100, seed=1)
    model = clone(kind(features=extractors(camera), random_state=0)).fit(rows, "cost")
    assert model.score(new, "cost") > 0.95
    assert model.feature_names_in_.tolist() == ["remark", "amount", "photo", "region"]
    expected = model.predict(new[new.columns[::-1]])
    assert_close(model.explain(new).sum(axis=1).to_numpy(), expected, 1e-5)
    assert (model.feature_importance(new, "cost") > 0.5).all()

    model.save(tmp_path / "model")
    moved = camera.rename(tmp_path / "moved")
    networks._loaded.cache_clear()
    for loaded in (delm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_close(loaded.set_params(features__photo__model=moved).predict(new), expected)
    with pytest.raises(ValueError, match="cannot be exported"):
        model.to_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize("library", ["pandas", "dask", "polars", "lazy polars"])
def test_each_extractor_runs_once_a_row(library, camera, tmp_path, monkeypatch):
    (rows := claims(600)).to_parquet(path := tmp_path / "claims.parquet", row_group_size=200)
    run, counts = HashedText.__call__, []
    monkeypatch.setattr(HashedText, "__call__", lambda *a: counts.append(len(a[1])) or run(*a))
    read = {"pandas": pd, "dask": dd, "polars": pl}.get(library)
    frame = read.read_parquet(path) if read else pl.scan_parquet(path)
    model = delm.ELMRegressor(features=extractors(camera), random_state=0).fit(frame, "cost")
    assert sum(counts) == 600
    assert model.score(frame, "cost") == pytest.approx(model.score(rows, "cost"))
    assert model.score(rows, "cost") > 0.95


def test_a_cluster_fits_a_frame_in_memory_and_resumes(camera, client, tmp_path):
    rows = claims(500)
    model = delm.ELMRegressor(features=extractors(camera), checkpoint=tmp_path / "progress")
    first = model.fit(rows, "cost").predict(rows)
    assert model.score(rows, "cost") > 0.95
    assert_close(clone(model).fit(rows, "cost").predict(rows), first)


def test_a_stream_takes_a_column_of_text():
    rows, model = claims(600).drop(columns="photo"), delm.ELMRegressor(0)
    model.set_params(features={"remark": delm.TextFeatures(64)})
    for start in range(0, 600, 100):
        model.partial_fit(rows[start : start + 100], "cost")
    late, fine = (model.predict(rows.assign(remark=f"parcel was {w}")) for w in ("late", "fine"))
    assert np.mean(late - fine) == pytest.approx(2, abs=0.7)


def test_an_image_may_be_bytes_a_path_or_missing(camera, tmp_path):
    (path := tmp_path / "red.png").write_bytes(red := png((255, 0, 51), (9, 5)))
    features = delm.PretrainedFeatures(camera).fit([red])
    found = features.transform([red, str(path), None, path])
    assert_close(found, np.outer([1, 1, 0, 1], [1, 0, 0.2]), 1e-6)
    with pytest.raises(ValueError, match="cannot be read"):
        features.transform([red[:20]])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"note": delm.TextFeatures()}, "names 'note'"),
        ({"amount": delm.TextFeatures()}, "one text a row"),
        ({"remark": delm.RandomFeatures()}, "must be TextFeatures"),
    ],
)
def test_a_wrong_extractor_is_refused(features, message):
    with pytest.raises(ValueError, match=message):
        delm.ELMRegressor(features=features).fit(claims(30), "cost")


def test_free_text_without_an_extractor_is_left_out_though_some_repeats():
    rows = claims(200).drop(columns="photo")
    rows.loc[:20, "remark"] = "no remark"
    with pytest.warns(UserWarning, match=r"features=\{'remark': delm.TextFeatures"):
        model = delm.ELMRegressor(10).fit(rows, "cost")
    assert model.predict(rows.drop(columns="remark")).shape == (200,)


def test_one_rare_category_does_not_silence_the_report_of_unseen_ones(recwarn):
    rows = claims(300)[["amount", "region", "cost"]]
    rows.loc[0, "region"] = "islands"
    model = delm.ELMRegressor(10).fit(rows, "cost")
    model.predict(rows)
    assert not recwarn
    with pytest.warns(UserWarning, match="never saw, such as .*'North'"):
        model.predict(rows.replace("north", "North"))


def test_from_the_command_line(camera, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    claims(500).to_parquet("claims.parquet")
    (new := claims(50, seed=1)).to_parquet("new.parquet")
    for line in (
        "fit claims.parquet --target cost --features remark=text --features photo=pretrained "
        f"--set features__photo__model={camera} --set features__remark__n_features=128 -o model",
        "predict model new.parquet -o predictions.csv",
        "info model",
    ):
        commands.main(line.split(), standalone_mode=False)
    predicted = pd.read_csv("predictions.csv").iloc[:, -1]
    assert_close(predicted, delm.load("model").predict(new), 1e-5)
    assert np.corrcoef(predicted, new.cost)[0, 1] > 0.97


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"feature_extractor_type": "CLIPFeatureExtractor", "size": 4, "crop_size": 4}, 1),
        ({"image_processor_type": "ConvNextImageProcessor", "size": 4, "crop_pct": 1}, 1),
        ({"image_processor_type": "ViTImageProcessorFast", "size": 4, "resample": 4}, 1 / 3),
        ({"size": 4, "do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"size": {"shortest_edge": 4, "longest_edge": 8}}, "size.longest_edge"),
        ({"image_processor_type": "EfficientNetImageProcessor"}, "EfficientNet"),
    ],
)
def test_each_image_setting_is_followed_or_refused(camera, settings, outcome):
    settings = settings | {"do_normalize": False}
    (camera / "preprocessor_config.json").write_text(json.dumps(settings))
    images = np.zeros((1, 4, 12, 3), "u1")
    images[:, :, 4:8] = 255
    features = delm.PretrainedFeatures(camera, channels="last")
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            features.fit(images)
    else:
        assert_close(features.fit_transform(images), np.full((1, 3), outcome), 0.01)
