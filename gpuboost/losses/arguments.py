"""A loss's own parameters. They are the arguments of its constructor, which it keeps under their names."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

Owner = TypeVar("Owner")


def argument_names(loss: object) -> list[str]:
    """Those of the constructor, with stars before any that gathers several."""
    if type(loss).__init__ is object.__init__:
        return []
    _, *arguments = inspect.signature(type(loss).__init__).parameters.values()
    stars: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [stars.get(argument.kind, "") + argument.name for argument in arguments]


def kept_arguments(loss: object) -> dict[str, Any]:
    return {name: getattr(loss, name) for name in argument_names(loss) if hasattr(loss, name)}


def rebuild(loss: Owner, changes: Mapping[str, Any]) -> Owner:
    """A new loss with some other arguments. Its constructor checks them, and derives whatever depends on them."""
    title = type(loss).__name__
    names = argument_names(loss)
    kept = kept_arguments(loss)
    if unknown := [name for name in changes if name not in names]:
        offer = f"only {names}" if names else "nor any other: a loss's parameters are the arguments of its constructor"
        raise ValueError(f"{title} has no parameter {unknown[0]!r}, {offer}.")

    lost = [name for name in names if name not in kept]
    if not lost:
        rebuilt = type(loss)(**kept | dict(changes))
        # A constructor that stores something else than it is given would do that again to what it has stored.
        unchanged = [name for name in kept if name not in changes]
        lost = [name for name in unchanged if not are_equal(getattr(rebuilt, name), kept[name])]
    if lost:
        raise ValueError(
            f"To have its parameters set, {title} must name each argument of its constructor, and keep it unchanged "
            f"as an attribute of that name. It does not keep {lost}."
        )
    return rebuilt


def are_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)
