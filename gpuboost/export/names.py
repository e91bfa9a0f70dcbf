"""Names for an export's features and values."""

from collections import Counter

from gpuboost.data.schema import Schema


class DistinctNames:
    """Gives out each name once. A name that is taken gets "_2", "_3" and so on."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self.n_tries: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self.n_tries[wanted] += 1
            name = f"{wanted}_{self.n_tries[wanted] + 1}"
        self.taken.add(name)
        return name


def column_titles(schema: Schema) -> list[str]:
    """[column]: its name as text. No format has empty names, so such a column goes by its position."""
    return [title or f"x{column}" for column, title in enumerate(schema.titles)]


def feature_titles(schema: Schema) -> list[str]:
    """[feature]: a column's own feature has its name, and any other says what it is derived from. They may repeat."""
    titles = column_titles(schema)
    result = [titles[column] for column in schema.column_of_feature.tolist()]
    for number, label_feature in schema.label_features.items():
        if number >= len(schema.feature_columns):
            columns = "_and_".join(titles[column] for column in label_feature.columns)
            result[number] = f"{columns}_{label_feature.kind}"
    for number, sum_feature in schema.sum_features.items():
        operation = "_minus_" if sum_feature.is_difference else "_plus_"
        result[number] = operation.join(titles[column] for column in sum_feature.columns)
    return result
