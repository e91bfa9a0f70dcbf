"""The MLflow flavour, on a store in a temporary folder. conftest.py turns MLflow's telemetry off."""

import json

import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
from mlflow.pyfunc import scoring_server
from sklearn.pipeline import make_pipeline

import gpuboost.mlflow
from tests.support import classifier, regressor

FRAME = pd.DataFrame({"town": ["Ayr", "Ely", None] * 20, "rooms": [2, 5, 3, np.nan] * 15})
FRAME["kind"] = pd.Categorical(["flat", "house"] * 30)
FRAME["band"] = pd.Categorical([1, 2, 3] * 20)
FRAME["sold"] = pd.date_range("2024-01-01", periods=60)
FRAME["seen"] = pd.date_range("2024-01-01", periods=60, tz="Europe/Paris")
FRAME["wait"] = pd.to_timedelta(range(60), unit="h")
FRAME["floors"] = pd.array([1, 2, None, 3] * 15, "Int64")


@pytest.fixture(scope="module")
def model():
    return classifier().fit(FRAME, ["low", "high", "middle"] * 20)


@pytest.fixture(autouse=True)
def local_store(tmp_path, monkeypatch):
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(variable, (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(mlflow.models, "infer_pip_requirements", lambda *_, **__: pytest.fail("It starts a process."))


def test_logged_model_loads_back(model, tmp_path):
    with mlflow.start_run():
        logged = gpuboost.mlflow.log_model(model, input_example=FRAME[:4], registered_model_name="homes")
        assert gpuboost.mlflow.log_model(model, artifact_path="older").name == "older"
    assert set(logged.flavors) == {"gpuboost", "python_function"}
    for uri in (logged.model_uri, "models:/homes/1"):
        assert gpuboost.mlflow.load_model(uri).predict_proba(FRAME).tobytes() == model.predict_proba(FRAME).tobytes()
    assert mlflow.pyfunc.load_model(logged.model_uri).predict(FRAME).tolist() == model.predict(FRAME).tolist()
    assert [path.name for path in tmp_path.rglob("data/*")] == ["model.gpuboost"] * 2


@pytest.mark.parametrize(
    "input_example", [None, FRAME[:2], pl.from_pandas(FRAME[:2])], ids=["none", "pandas", "Polars"]
)
def test_pyfunc_gives_the_chosen_method(model, tmp_path, input_example):
    gpuboost.mlflow.save_model(model, tmp_path / "saved", method="predict_proba", input_example=input_example)
    pyfunc = mlflow.pyfunc.load_model(tmp_path / "saved")
    assert pyfunc.predict(FRAME).tobytes() == model.predict_proba(FRAME).tobytes()
    assert pyfunc.predict(FRAME, params={"method": "predict"}).tolist() == model.predict(FRAME).tolist()
    if input_example is not None:
        assert pyfunc.predict(pyfunc.input_example).tobytes() == model.predict_proba(FRAME[:2]).tobytes()
    with pytest.raises(ValueError, match=r"method must be one of .* not 'save'"):
        pyfunc.predict(FRAME, params={"method": "save"})

    # This is what `mlflow models serve` does with a request.
    records = [{"town": None, "rooms": 4.0, "kind": "flat", "band": 2, "sold": "2024-02-01"}]
    records[0] |= {"seen": "2024-02-01T12:00:00Z", "wait": "2 days 17:30:00", "floors": None}
    request = json.dumps({"dataframe_records": records})
    answer = scoring_server.invocations(request, "application/json", pyfunc, pyfunc.metadata.get_input_schema())
    assert json.loads(answer.response)["predictions"] == model.predict_proba(records).tolist()


@pytest.mark.parametrize(
    ("columns", "types"), [(["town", "rooms"], ["string", "double"]), (["town", "band"], ["any"] * 2)]
)
def test_all_columns_have_a_type_or_none_has(columns, types):
    signature = gpuboost.mlflow.signature_of_example(FRAME[columns], np.zeros(60))
    assert [column["type"] for column in signature.inputs.to_dict()] == types


def test_pyfunc_gives_intervals(tmp_path):
    target = np.sin(np.arange(60.0))
    model = regressor().fit(FRAME[:30], target[:30], X_val=FRAME[30:], y_val=target[30:])
    gpuboost.mlflow.save_model(model, tmp_path / "saved", method="predict_interval")
    intervals = mlflow.pyfunc.load_model(tmp_path / "saved").predict(FRAME, params={"coverage": 0.5})
    assert intervals.tobytes() == model.predict_interval(FRAME, 0.5).tobytes()


def test_requirements(model, tmp_path):
    gpuboost.mlflow.save_model(model, tmp_path / "saved", extra_pip_requirements=["polars"])
    requirements = (tmp_path / "saved" / "requirements.txt").read_text(encoding="utf-8").split()
    assert {f"gpuboost=={gpuboost.__version__}", "polars"} < set(requirements)


def test_a_pipeline_is_refused(model, tmp_path):
    with pytest.raises(TypeError, match="must be a gpuboost estimator, not a Pipeline"):
        gpuboost.mlflow.save_model(make_pipeline(model), tmp_path / "saved")


def test_lightgbm_flavour(model, tmp_path):
    mlflow.lightgbm.save_model(model.to_lightgbm(), tmp_path / "saved", pip_requirements=["lightgbm"])
    predictions = mlflow.pyfunc.load_model(tmp_path / "saved").predict(model.encode(FRAME))
    np.testing.assert_allclose(predictions, model.predict_proba(FRAME), atol=1e-9)
    with pytest.raises(ValueError, match=r"no gpuboost model: its flavours are \['lightgbm'"):
        gpuboost.mlflow.load_model(tmp_path / "saved")
