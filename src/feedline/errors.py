"""The exceptions and the warning that Feedline raises."""


class FeedlineError(Exception):
    """The base of every error that Feedline raises itself."""


class PlanError(FeedlineError, ValueError):
    """The pipeline is wrong. Raised at the line that builds it, where that can be known."""


class DataError(FeedlineError):
    """The data is damaged or contradicts itself. Names the file, and the line or record."""


class StateError(FeedlineError):
    """A saved state does not belong to this pipeline. Says what differs."""


class FeedlineWarning(UserWarning):
    """Something that runs, but is probably not what was meant."""
