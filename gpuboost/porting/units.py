"""Converting the parameters that depend on how a library scales a loss's derivatives.

Let its gradients be a times ours and its hessians b times ours. With g and h as our sums, its leaf is

    −shrink(a g, L1) / (b h + L2) = (a / b) × −shrink(g, L1 / a) / (h + L2 / b),

and its gains are a² / b times ours. So with other penalties and another rate, our trees are the same as its own. All
three libraries measure a gain as twice the fall in the penalised loss.
"""

from typing import Any, NamedTuple


class Units(NamedTuple):
    gradient: float = 1.0  # its gradients over ours
    hessian: float = 1.0  # its hessians over ours
    score: float = 1.0  # our raw scores over its own

    def weighted(self, weight: float) -> "Units":
        """The same if all of its rows weigh so many times ours."""
        return self._replace(gradient=self.gradient * weight, hessian=self.hessian * weight)

    def convert(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Our parameters, from a dict that has our names and its values."""
        step_ratio = self.gradient / self.hessian
        factors = {
            "learning_rate": step_ratio * self.score,
            "max_delta_step": 1 / step_ratio,
            "l1_regularization": 1 / self.gradient,
            "l2_regularization": 1 / self.hessian,
            "min_child_weight": 1 / self.hessian,
            "min_split_gain": 1 / (self.gradient * step_ratio),
        }
        converted = {name: parameters[name] * factor for name, factor in factors.items() if parameters[name]}
        return parameters | converted


# A softmax over two classes grows two trees that mirror each other, each with twice the logistic loss's hessians. The
# log-odds are the difference of their scores.
TWO_CLASS_SOFTMAX = Units(hessian=2.0, score=2.0)
