"""`ExplainsWrongNames`: an estimator that derives from it says what to write for a name that it does not have.

It changes only the text of errors. A wrong keyword is still a TypeError, a wrong name in `set_params` a ValueError,
and a missing attribute an AttributeError.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from gpuboost.estimators.rules import RULES, Rule, as_list
from gpuboost.estimators.sklearn_bases import BaseEstimator
from gpuboost.porting import advice, table
from gpuboost.porting.advice import Place, in_words, report, sentences

CACHE_SIZE = 256
MOST_LISTED_NAMES = 12


@functools.lru_cache(CACHE_SIZE)
def keywords_of(function: Callable[..., Any]) -> tuple[str, ...] | None:
    """The keywords that a method takes, or None if it takes any."""
    _, *parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return tuple(parameter.name for parameter in parameters)


def unknown_keywords(function: Callable[..., Any], given: Iterable[str]) -> list[str]:
    accepted = keywords_of(function)
    return [] if accepted is None else [name for name in given if name not in accepted]


def parameters_of(estimator: type[Any]) -> Place:
    return Place(keywords_of(estimator.__init__) or (), "a parameter of the estimator")


def fit_arguments_of(estimator: type[Any]) -> Place:
    names = keywords_of(estimator.fit) if hasattr(estimator, "fit") else None
    return Place(names or (), "an argument of `fit`")


def members_of(estimator: type[Any], own_attributes: Collection[str] = ()) -> Place:
    names = [name for name in [*dir(estimator), *own_attributes] if not name.startswith("_")]
    return Place(names, "a method or attribute of the estimator")


def explain_each(names: Sequence[str], tables: Sequence[table.Table], places: Sequence[Place]) -> list[str]:
    advice_by_name = {name: advice.name_advice(name, tables, places) for name in names}
    own_names = places[0].names
    fallback = "`help()` lists the names."
    if 0 < len(own_names) <= MOST_LISTED_NAMES:
        fallback = f"The names are {in_words([f'`{name}`' for name in own_names])}."
    return [f"`{name}`: {text or fallback}" for name, text in advice_by_name.items()]


def wrong_values(estimator: object, rules: Mapping[str, Rule]) -> list[str]:
    """A complaint for each parameter that breaks its rule, and for each callback of another library."""
    problems = []
    for name, rule in rules.items():
        value = getattr(estimator, name)
        if name == "callbacks" and (texts := list(filter(None, map(advice.callback_advice, as_list(value))))):
            problems += [f"In callbacks: {text}" for text in texts]
        elif not rule.accepts(value):
            problems.append(sentences(rule.complaint(name, value), advice.value_advice(name, value)))
    return problems


def foreign_values(given: Mapping[str, Any]) -> list[str]:
    """Other libraries' values among the parameters. `fit` would refuse them, but only once the names are mended."""
    problems = []
    for name, value in given.items():
        is_refused = name in RULES and value is not None and not RULES[name].accepts(value)
        if (is_refused or name == "loss") and (text := advice.value_advice(name, value)):
            problems.append(f"`{name}={value!r}`: {text}")
    return problems


def explain_parameters(heading: str, estimator: type[Any], unknown: Sequence[str], given: Mapping[str, Any]) -> str:
    """The message for names that are not among an estimator's parameters. `given` has those of the whole call."""
    places = [parameters_of(estimator), fit_arguments_of(estimator)]
    problems = explain_each(unknown, [table.PARAMETERS, table.FIT_ARGUMENTS], places)
    problems += foreign_values({name: value for name, value in given.items() if name not in unknown})
    is_foreign = any(advice.foreign_advice(name, [table.PARAMETERS]) for name in unknown)
    return report(heading, problems) + (f"\n{advice.TRANSLATE_HINT}" if is_foreign else "")


def refuse_unknown_parameters(estimator: type[Any], constructor: Callable[..., None], given: Mapping[str, Any]) -> None:
    if unknown := unknown_keywords(constructor, given):
        raise TypeError(explain_parameters(unexpected(estimator.__name__, unknown), estimator, unknown, given))


def explain_grid(search: object, unknown: Sequence[str], searchable: Sequence[str]) -> str:
    """The message for names that a search's `param_grid` cannot vary."""
    heading = f"param_grid cannot vary {list(unknown)}, only {list(searchable)}."
    foreign = unknown_keywords(type(search).__init__, [name.partition("__")[0] for name in unknown])
    return explain_parameters(heading, type(search), foreign, {})


def explain_arguments(estimator: type[Any], method: Callable[..., Any], unknown: Sequence[str]) -> str:
    """The message for keywords that a method does not take."""
    here = Place(keywords_of(method) or (), f"an argument of `{method.__name__}`")
    others = [parameters_of(estimator), fit_arguments_of(estimator), members_of(estimator)]
    tables = [table.FIT_ARGUMENTS, table.PARAMETERS]
    if not method.__name__.startswith("fit"):
        tables.insert(0, table.PREDICT_ARGUMENTS)
        # The parameter `n_estimators` cannot stand in for the argument of `predict`.
        others = [place._replace(names=set(place.names) - {"n_estimators"}) for place in others]
    heading = unexpected(f"{estimator.__name__}.{method.__name__}", unknown)
    return report(heading, explain_each(unknown, tables, [here, *others]))


def unexpected(function: str, unknown: Sequence[str]) -> str:
    """Python's own words."""
    kind = "an unexpected keyword argument" if len(unknown) == 1 else "unexpected keyword arguments"
    return f"{function}() got {kind} {in_words([repr(name) for name in unknown])}."


@functools.lru_cache(CACHE_SIZE)
def explain_attribute(estimator: type[Any], name: str, own_attributes: tuple[str, ...]) -> str:
    """The message for a missing attribute. It is cached, since scikit-learn probes estimators with `hasattr`."""
    heading = f"{estimator.__name__!r} object has no attribute {name!r}"
    if name.startswith("_"):
        return heading
    is_documented = f"\n{name} : " in (inspect.getdoc(estimator) or "")
    if is_documented:
        return f"{heading}. It is set by `fit`."
    text = advice.name_advice(name, [table.ATTRIBUTES, table.PARAMETERS], [members_of(estimator, own_attributes)])
    return sentences(f"{heading}.", text)


def explaining(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method, with better errors for wrong keywords and for other libraries' containers of data."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **options: Any) -> Any:
        # Nothing is looked at until the call has failed, so a prediction for one row stays as fast.
        try:
            return method(self, *arguments, **options)
        except (TypeError, ValueError):
            if unknown := unknown_keywords(method, options):
                raise TypeError(explain_arguments(type(self), method, unknown)) from None
            for value in [*arguments, *options.values()]:
                if text := advice.data_advice(value):
                    raise TypeError(text) from None
            raise

    return call


class ExplainsWrongNames(BaseEstimator):
    """The constructor, `set_params`, the attributes and each public method of our estimators explain wrong names."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("gpuboost."):
            return  # A function in a user's subclass may be a coroutine or a parameter's default, or take a DMatrix.
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(cls, name, explaining(member))

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as scikit-learn does. If any name is wrong, none is set.

        Parameters
        ----------
        **params : dict
            The new values, by name.

        Returns
        -------
        self
            The estimator.
        """
        own_names = self.get_params(deep=False)
        if unknown := [name for name in params if name.partition("__")[0] not in own_names]:
            noun = "parameter" if len(unknown) == 1 else "parameters"
            heading = f"Invalid {noun} {in_words([repr(name) for name in unknown])} for estimator {self}."
            raise ValueError(explain_parameters(heading, type(self), unknown, params))
        return super().set_params(**params)

    # A type checker that saw these two would allow any keyword and any attribute.
    if not TYPE_CHECKING:

        def __new__(cls, /, *arguments: Any, **options: Any) -> Self:
            # A dataclass gets its `__init__` only after `__init_subclass__` has run, so that cannot be wrapped there.
            is_decorated = hasattr(cls.__init__, "__wrapped__")  # It may then take more than its signature shows.
            if not is_decorated:
                refuse_unknown_parameters(cls, cls.__init__, options)
            return super().__new__(cls)

        def __getattr__(self, name: str) -> Any:
            if any(name in vars(base) for base in type(self).__mro__):
                # Python has dropped a property's own error, such as NotFittedError, so the property raises it again.
                return object.__getattribute__(self, name)
            # With a name and no object, the interpreter adds no suggestion of its own.
            raise AttributeError(explain_attribute(type(self), name, tuple(vars(self))), name=name)
