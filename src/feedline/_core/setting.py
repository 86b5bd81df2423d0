"""A value in a step's `settings()` that more than one saved value fits."""

from collections.abc import Callable


class LenientSetting(str):
    """Saved as the text that it is. `also_fits` is asked about a saved value that differs."""

    also_fits: Callable[[object], bool]

    def __new__(cls, text: str, also_fits: Callable[[object], bool]) -> "LenientSetting":
        setting = super().__new__(cls, text)
        setting.also_fits = also_fits
        return setting


def fits(saved: object, setting: object) -> bool:
    """Whether `setting`, which differs from `saved`, accepts it all the same."""
    return isinstance(setting, LenientSetting) and setting.also_fits(saved)
