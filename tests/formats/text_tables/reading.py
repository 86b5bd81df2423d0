import feedline as fl


def columns(path, **options):
    """A table as lists, with None for NaN too, so that it compares with ==."""
    data = fl.read_csv(path, **options).to_numpy()
    return {name: [v if v == v else None for v in c.tolist()] for name, c in data.items()}


def types(path, **options):
    return [str(spec) for spec in fl.read_csv(path, **options).element_spec.values()]


def matrix(path, **options):
    return fl.read_matrix(path, **options).to_numpy().tolist()
