"""A mark for tests that hold gpuboost against the behaviour of XGBoost or LightGBM, which a new release may change."""

import lightgbm
import pytest
import xgboost

# The releases that gpuboost.porting follows. After raising one, mend whatever then fails.
FOLLOWED = {xgboost: "3.2.0", lightgbm: "4.7.0"}

# With any other release such a test still runs, and its failure is reported but does not fail the suite.
follows_the_peers = pytest.mark.xfail(
    any(library.__version__ != release for library, release in FOLLOWED.items()),
    reason="XGBoost or LightGBM is not the release that gpuboost.porting follows",
    strict=False,
)
