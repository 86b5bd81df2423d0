# MOVED
from feedline._formats.file_format import FileColumns, file_rows  # noqa: F401
