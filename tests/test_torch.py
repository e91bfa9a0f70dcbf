"""Torch tensors as input. Torch is too large for the test extra, so these tests run where it is installed."""

import numpy as np
import pytest

from gpuboost.kernels.arrays import to_host
from tests.support import classifier, make_data, on_each_kernel_set, regressor

torch = pytest.importorskip("torch")

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
pytestmark = pytest.mark.parametrize("device", DEVICES)


@on_each_kernel_set
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64], ids=str)
def test_tensors_give_the_model_and_the_bytes_of_numpy(dtype, kernel_set, device):
    X, y = make_data(300, 4, n_classes=3)
    features = torch.tensor(8 * X, device=device).to(dtype).T.contiguous().T
    on_host = features.double().cpu().numpy()
    weights = 1.0 + y
    expected = classifier(n_estimators=2).fit(on_host, y, weights)

    model = classifier(n_estimators=2, **kernel_set)
    model.fit(features, torch.tensor(y, device=device), torch.tensor(weights, device=device))
    assert model.fingerprint_ == expected.fingerprint_
    for method in ("predict", "predict_proba", "apply", "shap_values"):
        result = getattr(model, method)(features)
        assert (type(result), result.device) == (torch.Tensor, features.device)
        assert to_host(result).tobytes() == getattr(expected, method)(on_host).tobytes()
    assert model.score(features, torch.tensor(y, device=device)) == expected.score(on_host, y)


@on_each_kernel_set
def test_tensors_that_need_gradients_in_batches_and_as_a_grid(kernel_set, device):
    X, y = make_data(300, 4, missing=0.1)
    features = torch.tensor(X, device=device, requires_grad=True)
    target = torch.tensor(y, device=device, requires_grad=True)
    expected = regressor(n_estimators=2).fit(X, y)

    model = regressor(n_estimators=2, **kernel_set)
    model.fit_batches([(features[:100], target[:100]), (features[100:], target[100:])])
    assert model.fingerprint_ == expected.fingerprint_
    dependence = model.partial_dependence(0, torch.tensor([0.0, 1.0], device=device), features)
    np.testing.assert_array_equal(dependence.values, expected.partial_dependence(0, [0.0, 1.0], X).values)
