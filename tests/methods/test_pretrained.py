"""Frozen ONNX networks. All but one test use small networks that are made here."""

import json
import pickle

import dask.dataframe as dd
import fsspec
import numpy as np
import onnx
import pandas as pd
import pytest
from helpers import assert_close
from onnx import helper, numpy_helper

import delm
from delm.cli import commands
from delm.layers import Pretrained, networks

WORDS = ["[UNK]", "red", "green", "blue", "cat", "dog", "hen"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 6)).astype("f4")


def write_network(path, nodes, inputs, weights):
    inputs = [helper.make_tensor_value_info(*each) for each in inputs]
    arrays = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "network", inputs, [onnx.ValueInfoProto(name="out")], arrays)
    path.parent.mkdir(exist_ok=True)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


def write_reader(folder, vectors=VECTORS):
    """Each token's vector. The tokenizer pads, and the network heeds no mask."""
    inputs = [
        (name, onnx.TensorProto.INT64, ["n", "t"]) for name in ("input_ids", "attention_mask")
    ]
    gather = helper.make_node("Gather", ["vectors", "input_ids"], ["out"])
    write_network(folder / "model.onnx", [gather], inputs, {"vectors": vectors})
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "padding": padding | {"pad_token": "[UNK]", "pad_to_multiple_of": None},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {w: i for i, w in enumerate(WORDS)},
            "unk_token": "[UNK]",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 4}')
    return folder


@pytest.fixture
def reader(tmp_path):
    return delm.PretrainedFeatures(write_reader(tmp_path / "network"))


def phrases(n_rows):
    rng = np.random.default_rng(0)
    animals = rng.choice(WORDS[4:], n_rows)
    colours = [" ".join(rng.choice(WORDS[1:4], rng.integers(4))) for _ in animals]
    return pd.Series(
        [f"{a} {b}" for a, b in zip(animals, colours, strict=True)], name="text"
    ), animals


def embedded(*words):
    mean = VECTORS[[WORDS.index(word) for word in words]].mean(axis=0)
    return mean / np.linalg.norm(mean)


def test_text_is_pooled_without_padding_and_cut_at_its_limit(reader):
    texts = ["cat", "red blue dog", "hen hen hen red blue blue", "", None]
    expected = [embedded("cat"), embedded("red", "blue", "dog"), embedded(*["hen"] * 3, "red")]
    assert_close(reader.fit_transform(texts), [*expected, np.zeros(6), np.zeros(6)], 1e-6)
    (reader.model / "1_Pooling").mkdir()
    (reader.model / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert_close(reader.fit_transform(texts[1:2]), [embedded("red")], 1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", [delm.ELMClassifier, delm.MLMOELMClassifier])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_fit_runs_the_network_once_a_row(reader, monkeypatch, kind, is_lazy):
    run, counts = Pretrained.__call__, []
    monkeypatch.setattr(Pretrained, "__call__", lambda *a: counts.append(len(a[1])) or run(*a))
    X, y = phrases(400)
    frame = dd.from_pandas(X.to_frame().assign(y=y), 3)
    model = kind(20, features=reader, class_weight="balanced", random_state=0)
    model.fit(*(frame.text, frame.y) if is_lazy else (X, y), X_val=X[:50], y_val=y[:50])
    assert sum(counts) == 450
    assert model.score(X, y) > 0.95


def test_classes_one_after_another_give_one_fit(reader):
    X, y = phrases(300)
    stream, whole = (
        delm.ELMClassifier(30, features=reader, alpha=1, standardize=False, random_state=0)
        for _ in range(2)
    )
    for label in np.unique(y):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[y == label], y[y == label])))
    assert_close(stream.decision_function(X), whole.fit(X, y).decision_function(X), 1e-4)


def test_a_cluster_gives_the_same_features(reader, client):
    X, y = phrases(200)
    model = delm.ELMClassifier(0, features=reader).fit(X, y)
    assert_close(model.transform(dd.from_pandas(X, 4)).compute(), model.transform(X), 1e-6)


def test_a_saved_model_refuses_another_network(reader, tmp_path):
    X, y = phrases(60)
    model = delm.ELMClassifier(0, features=reader).fit(X, y)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(delm.load(tmp_path / "model").predict(X), model.predict(X))
    networks._loaded.cache_clear()
    write_reader(reader.model, -VECTORS)
    loaded = delm.load(tmp_path / "model")
    with pytest.raises(ValueError, match="not the one that this model was fitted on"):
        loaded.predict(X)
    (reader.model / "model.onnx").unlink()
    with pytest.raises(FileNotFoundError, match="Copy or link it"):
        loaded.predict(X)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("cat", "one string"),
        (np.ones((3, 2)), "one text a row"),
        (["cat", 3], "not text"),
        (pd.DataFrame({"a": ["cat"], "b": ["dog"]}), "one column of text"),
    ],
)
def test_what_is_not_text_is_refused(reader, X, message):
    with pytest.raises(ValueError, match=message):
        reader.fit_transform(X)


def test_images_are_scaled_as_the_network_says(tmp_path):
    inputs = [("pixels", onnx.TensorProto.FLOAT, ["n", 3, 4, 4])]
    write_network(
        tmp_path / "net.onnx", [helper.make_node("Relu", ["pixels"], ["out"])], inputs, {}
    )
    colours = np.random.default_rng(0).integers(256, size=(5, 1, 1, 3), dtype="u1")
    images, model = np.tile(colours, (1, 9, 7, 1)), delm.PretrainedFeatures(tmp_path / "net.onnx")
    with pytest.raises(ValueError, match="does not say how its images are scaled"):
        model.fit(images)
    with pytest.raises(ValueError, match="Transpose or reshape"):
        model.fit(images / 255)
    plain = np.random.default_rng(0).normal(size=(5, 3, 4, 4))
    assert_close(model.fit_transform(plain), plain.clip(0).mean(axis=(2, 3)), 1e-6)
    settings = {"size": {"shortest_edge": 4}, "image_mean": [0.1, 0.2, 0.3], "image_std": [2, 3, 4]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    expected = ((colours[:, 0, 0] / 255 - [0.1, 0.2, 0.3]) / [2, 3, 4]).clip(0)
    for X in (images, images.transpose(0, 3, 1, 2)):
        assert_close(model.fit_transform(X), expected, 1e-5)
    with pytest.raises(ValueError, match="as uint8"):
        model.fit(images / 255)


def test_from_the_command_line(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = phrases(200)
    X.to_frame().assign(id=range(200), animal=y).to_csv("rows.csv", index=False)
    for command in [
        "fit rows.csv --target animal --drop id --features pretrained --hidden 20 -o model.zarr "
        "--set features__model=network",
        "predict model.zarr rows.csv -o out.csv --top 2 --keep animal",
    ]:
        commands(command.split(), standalone_mode=False)
    out = pd.read_csv("out.csv")
    assert (out.top_1 == out.animal).mean() > 0.95
    assert (out.top_1_probability >= out.top_2_probability).all()


@pytest.mark.slow
def test_a_network_by_its_name_on_the_hub():
    model = delm.PretrainedFeatures("Xenova/all-MiniLM-L6-v2")
    try:
        H = model.fit_transform(["This is an example sentence", "A longer one, " * 400])
    except FileNotFoundError:
        pytest.skip("The Hugging Face hub is out of reach.")
    # What sentence-transformers gives for the first.
    np.testing.assert_allclose(H[0, :3], [0.06766, 0.06350, 0.04871], atol=1e-4)


def table(n_rows=120):
    rng = np.random.default_rng(0)
    animals, colours = rng.choice(WORDS[4:], n_rows), rng.choice(WORDS[1:4], n_rows)
    texts = [f"{a} {b}" for a, b in zip(animals, colours, strict=True)]
    return pd.DataFrame({"who": np.arange(n_rows) % 12, "text": texts, "animal": animals})


def test_features_of_a_series_of_texts_keep_its_index(reader):
    texts = pd.Series(["cat", "dog", "hen"], [2, 0, 1], name="text")
    features = reader.set_output(transform="pandas").fit(texts).transform(texts)
    assert features.index.tolist() == [2, 0, 1]


def test_feature_maps_with_their_channels_last_are_averaged_over_their_places(tmp_path):
    write_network(
        path := tmp_path / "keras.onnx",
        [helper.make_node("Relu", ["pixels"], ["out"])],
        [("pixels", onnx.TensorProto.FLOAT, ["n", 7, 7, 32])],
        {},
    )
    X = np.random.default_rng(0).normal(size=(5, 7, 7, 32))
    features = delm.PretrainedFeatures(path, channels="last").fit_transform(X)
    np.testing.assert_allclose(features, X.clip(0).mean(axis=(1, 2)), atol=1e-5)


def test_an_output_whose_features_could_be_either_axis_needs_channels(tmp_path):
    node, shape = helper.make_node("Relu", ["steps"], ["out"]), ["n", 4, 9]
    write_network(
        path := tmp_path / "a.onnx", [node], [("steps", onnx.TensorProto.FLOAT, shape)], {}
    )
    X = np.random.default_rng(0).random((5, 4, 9))
    with pytest.raises(ValueError, match="channels='first' or 'last'"):
        delm.PretrainedFeatures(path).fit(X)
    for channels, axis in [("first", 2), ("last", 1)]:
        features = delm.PretrainedFeatures(path, channels=channels).fit_transform(X)
        assert_close(features, X.mean(axis), 1e-5)


def test_text_is_held_out_by_a_named_column(reader):
    rows = table()
    model = delm.ELMClassifier(0, features=reader)
    assert (
        model.fit(rows[["text", "who"]], rows.animal, groups="who").score(rows.text, rows.animal)
        > 0.9
    )


def test_the_command_line_finds_the_column_that_a_series_was(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (rows := table()).to_csv("rows.csv", index=False)
    delm.ELMClassifier(0, features=reader).fit(rows.text, rows.animal).save("model.zarr")
    commands(
        ["predict", "model.zarr", "rows.csv", "-o", "out.csv", "--keep", "who"],
        standalone_mode=False,
    )
    assert (pd.read_csv("out.csv").prediction == rows.animal).mean() > 0.9


def test_a_batch_whose_texts_are_all_missing(reader):
    model = reader.fit(["cat"])
    missing = pd.Series([np.nan], name="text")  # as read_csv gives it
    np.testing.assert_array_equal(model.transform(missing), model.transform([""]))


def test_images_of_another_size_are_resized(tmp_path):
    write_network(
        path := tmp_path / "net.onnx",
        [helper.make_node("Relu", ["pixels"], ["out"])],
        [("pixels", onnx.TensorProto.FLOAT, ["n", 3, 4, 4])],
        {},
    )
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 4}}')
    model = delm.PretrainedFeatures(path).fit(np.full((2, 9, 7, 3), 99, "u1"))
    assert model.transform(np.full((2, 12, 12, 3), 99, "u1")).shape == (2, 3)


def test_the_command_line_runs_the_network_once_a_row(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (rows := table()).to_csv("rows.csv", index=False)
    delm.ELMClassifier(0, features=reader).fit(rows[["text"]], rows.animal).save("model.zarr")
    run, counts = Pretrained.__call__, []
    monkeypatch.setattr(Pretrained, "__call__", lambda *a: counts.append(len(a[1])) or run(*a))
    commands(
        ["predict", "model.zarr", "rows.csv", "-o", "out.csv", "--top", "2"], standalone_mode=False
    )
    assert sum(counts) == len(rows)


def write_settings(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))


POOLING, MODEL = "1_Pooling/config.json", "config_sentence_transformers.json"
PROMPT = {MODEL: {"prompts": {"query": "red "}, "default_prompt_name": "query"}}


@pytest.mark.parametrize(
    ("files", "text", "expected"),
    [
        ({POOLING: {"pooling_mode": "cls"}}, "cat dog", VECTORS[4]),
        ({POOLING: {"pooling_mode": ["lasttoken"]}}, "cat dog", VECTORS[5]),
        ({POOLING: {"pooling_mode_max_tokens": True}}, "cat dog", VECTORS[4:6].max(axis=0)),
        ({POOLING: {"pooling_mode": "weightedmean"}}, "cat dog", [1, 2] @ VECTORS[4:6]),
        (PROMPT, "cat", VECTORS[1] + VECTORS[4]),
        ({MODEL: {"truncate_dim": 3}}, "cat", VECTORS[4, :3]),
        ({"sentence_bert_config.json": {"do_lower_case": True}}, "CAT", VECTORS[4]),
        ({"sentence_bert_config.json": {"max_seq_length": 1}}, "cat dog", VECTORS[4]),
        (
            {"tokenizer_config.json": {"model_max_length": 1, "truncation_side": "left"}},
            "cat dog",
            VECTORS[5],
        ),
        (
            {"tokenizer_config.json": {"model_max_length": 8192}},
            "cat " * 600 + "dog " * 600,
            VECTORS[4] + VECTORS[5],
        ),
    ],
)
def test_the_settings_of_a_network_of_text_are_followed(reader, files, text, expected):
    write_settings(reader.model, files)
    assert_close(reader.fit_transform([text])[0], expected / np.linalg.norm(expected), 1e-4)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({POOLING: {"pooling_mode": ["cls", "mean"]}}, "pooling_mode"),
        (PROMPT | {POOLING: {"include_prompt": False}}, "include_prompt"),
        ({"modules.json": [{"type": "models.Dense", "path": "2_Dense"}]}, "Dense module"),
    ],
)
def test_other_settings_are_refused_by_name(reader, files, name):
    write_settings(reader.model, files)
    with pytest.raises(ValueError, match=name):
        reader.fit(["cat"])
    assert reader.set_params(token_pooling="mean").fit_transform(["cat"]).shape == (1, 6)


def test_a_rows_features_do_not_depend_on_its_batch_in_a_quantised_network(tmp_path):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["out"]),
    ]
    write_network(tmp_path / "model.onnx", nodes, [("x", onnx.TensorProto.FLOAT, ["n", 2])], {})
    X = np.array([[0.1, 0.2], [500, 900]])
    features = delm.PretrainedFeatures(tmp_path).fit(X)
    assert_close(features.transform(X)[:1], features.transform(X[:1]))


def test_external_weights_are_pinned_and_may_be_links_or_at_a_url(reader, tmp_path):
    path = reader.model / "model.onnx"
    apart = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(path), path, **apart)
    (link := reader.model / "weights.bin").symlink_to(link.rename(tmp_path / "blob"))
    assert_close(reader.fit_transform(["cat"]), [embedded("cat")], 1e-6)
    for file in reader.model.iterdir():
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{file.name}", file.read_bytes())
    remote = delm.PretrainedFeatures(f"memory://{tmp_path.name}")
    assert_close(remote.fit_transform(["cat"]), [embedded("cat")], 1e-6)
    link.write_bytes((-VECTORS).tobytes())
    networks._loaded.cache_clear()
    with pytest.raises(ValueError, match="not the one"):
        reader.transform(["cat"])
    assert_close(reader.set_params(model=remote.model).transform(["cat"]), [embedded("cat")], 1e-6)


def test_workers_fetch_a_network_that_only_the_driver_reaches(tmp_path, client):
    for file in write_reader(tmp_path, 2 * VECTORS).iterdir():  # into this process's memory alone
        fsspec.filesystem("memory").pipe(f"/driver/{file.name}", file.read_bytes())
    X, y = phrases(200)
    rows = dd.from_pandas(X.to_frame().assign(y=y), 4)
    model = delm.ELMClassifier(0, features=delm.PretrainedFeatures("memory://driver")).fit(
        rows, "y"
    )
    assert model.score(X, y) > 0.95
    client.run(lambda: networks._loaded.cache_clear())
    labelled = delm.with_predictions(model, rows).compute()
    assert labelled.prediction.tolist() == model.predict(X).tolist()
