"""The part that `read_csv` and `read_matrix` share, once their arguments are checked."""

from feedline._core.spec import Spec
from feedline._dataset import Dataset
from feedline._formats.arrow.selection import Selection
from feedline._formats.reader_arguments import reads_in_order
from feedline._formats.text_tables.options import Options
from feedline._storage.files import Files


def text_dataset(
    reader: str,
    files: Files,
    options: Options,
    wanted: Selection | Spec | None,
    streaming: bool | None,
    on_error: str,
) -> Dataset:
    # These load pyarrow.
    from feedline._formats.text_tables.indexed import indexed_source
    from feedline._formats.text_tables.request import Request
    from feedline._formats.text_tables.stream import stream_source

    request = Request(reader, files, options, wanted)
    if reads_in_order(files, streaming, on_error, reader):
        return Dataset(stream_source(request, on_error))
    return Dataset(indexed_source(request))
