# MOVED
from feedline._formats.reader_arguments import Selection, selection  # noqa: F401
