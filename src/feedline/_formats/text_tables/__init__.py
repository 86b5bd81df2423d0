"""Tables in text files: `read_csv` and `read_matrix`.

A file's bytes become UTF-8 (`encoding`), its head gives a `TableLayout` (`layout`, `header`), and
the rest is cut into pieces of whole rows (`text_file`). The native kernel reads a piece that is
plainly spelt. pyarrow parses any other into text columns (`parsing`), after `records` has tidied it
if it needs that. `column_types` decides what the columns hold, and `conversion` converts them.
`table` joins the files, and `sources` makes the nodes.
"""
