"""The service of docs/serving.md, called as a WSGI server calls it."""

import io
import json

import pytest

from tests.test_docs import EXAMPLES

ROW = {"town": "Ely", "rooms": 4, "listed": "2025-01-01"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """The names that the page's first two examples define: those that save the model and that serve it."""
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("service"))
        exec("\n".join(EXAMPLES["serving.md"][:2]).replace("n_estimators=", 'device="cpu", n_estimators='), names)
    return names


def post(service, request):
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    statuses = []
    environ = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
    parts = service["application"](environ, lambda status, headers: statuses.append(status))
    return statuses[0], json.loads(b"".join(parts))


@pytest.mark.parametrize("rows", [[ROW, dict.fromkeys(ROW), ROW | {"town": "Rye"}], []])
def test_good_request(service, rows):
    probabilities = service["model"].predict_proba(rows).tolist()
    assert post(service, rows) == ("200 OK", {"classes": ["kept", "sold"], "probabilities": probabilities})


@pytest.mark.parametrize(
    ("request_body", "cause"),
    [
        (b"", "Expecting value"),
        (b"\xff[", "can't decode"),
        (ROW, "Send a list"),
        ([[1, 2, 3]], "Send a list"),
        ([{"town": "Ely"}], "lacks the columns ['rooms', 'listed']"),
        ([ROW | {"garden": 1}], "unknown columns ['garden']"),
        ([ROW, {}], "Rows 0 and 1 of X differ"),
        ([ROW | {"rooms": "four"}], "Column 'rooms' held numbers"),
        ([ROW | {"rooms": [4]}], "Column 'rooms'"),
        ([ROW | {"rooms": 10**400}], "too large"),
        ([ROW | {"listed": "01/03/2024"}], "Column 'listed' held dates"),
        ([ROW | {"town": 7}], "Column 'town' had labels like 'Ayr'"),
    ],
)
def test_bad_request_is_told_its_cause(service, request_body, cause):
    status, result = post(service, request_body)
    assert status == "400 Bad Request"
    assert cause in result["error"]
