import numpy as np
from scipy import sparse

from xpnn import MLPRegressor


def frame_of(library, **columns):
    """A column is a list, or what `declared` gives."""
    if library.__name__ == "pyarrow":
        return library.table(columns)
    return library.DataFrame(columns)


def declared(library, values, categories):
    if library.__name__ == "pandas":
        return library.Categorical(values, categories)
    if library.__name__ == "polars":
        return library.Series(values, dtype=library.Enum(categories))
    codes = [None if value is None else categories.index(value) for value in values]
    return library.DictionaryArray.from_arrays(library.array(codes), categories)


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def chosen(encoder, table):
    """For each row of a table with one column, the name of the matrix's column that is 1."""
    names, matrix = encoder.names(), dense(encoder.transform(table))
    return [" and ".join(names[at] for at in np.flatnonzero(row)) for row in matrix]


def fitted(x):
    return MLPRegressor(max_iter=2, random_state=0).fit(x, np.arange(x.shape[0]))
