"""`cache` and `materialize`, each beside its list model."""

from dataclasses import replace

from hypothesis import strategies as st

from feedline._storage.cache_folder import cache_root
from tests.contract.model import operator


def _frozen(p, draw, name, **changes):
    on_disk = draw(st.integers(0, 3)) == 0

    def build():
        return getattr(p.build(), name)(cache_root() / "chains" if on_disk else None)

    return replace(
        p,
        text=f"{p.text}.{name}(on_disk={on_disk})",
        build=build,
        model=lambda _: p.model(0),
        passes=p.passes if p.indexed else None,
        in_order=p.in_order and p.indexed,
        **changes,
    )


@operator
def cache(p, draw):
    return _frozen(p, draw, "cache")


@operator
def materialize(p, draw):
    return _frozen(p, draw, "materialize", indexed=True)
