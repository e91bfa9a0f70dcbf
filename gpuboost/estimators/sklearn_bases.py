"""scikit-learn's base classes, with types.

scikit-learn ships none, and mypy allows any attribute and any argument on a subclass of a class that it does not know.
These declarations let it catch a misspelt name, in our code and in our users'.
"""

from typing import TYPE_CHECKING, Any, Self

__all__ = ["BaseEstimator", "ClassifierMixin", "RegressorMixin"]

if TYPE_CHECKING:

    class BaseEstimator:
        def get_params(self, deep: bool = True) -> dict[str, Any]: ...

        def set_params(self, **params: Any) -> Self: ...

        def get_metadata_routing(self) -> Any: ...

        def set_fit_request(self, **requests: bool | str | None) -> Self: ...

        def set_predict_request(self, **requests: bool | str | None) -> Self: ...

        def set_score_request(self, **requests: bool | str | None) -> Self: ...

        def __sklearn_tags__(self) -> Any: ...

    class RegressorMixin: ...

    class ClassifierMixin:
        def set_predict_proba_request(self, **requests: bool | str | None) -> Self: ...

        def set_decision_function_request(self, **requests: bool | str | None) -> Self: ...

else:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
