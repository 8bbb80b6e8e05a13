"""The one reader of users' files: plain text, and records as JSON lines, a JSON array or a spreadsheet's table.

Bytes become text in `text`, text becomes records in `json_files` and `tables`, and a `Reader` turns those into an
analysis's own items. A file gives the clean result, or an error with its name, the line and the cause.
"""

from minillm.analysis.records.account import FromFile, input_file, screened
from minillm.analysis.records.json_files import read_json
from minillm.analysis.records.reader import Layout, Reader, holds_records
from minillm.analysis.records.record import FileRecord
from minillm.analysis.records.tables import csv_reader
from minillm.analysis.records.text import as_typed, line_error, read_prose, read_text

__all__ = [
    "FileRecord",
    "FromFile",
    "Layout",
    "Reader",
    "as_typed",
    "csv_reader",
    "holds_records",
    "input_file",
    "line_error",
    "read_json",
    "read_prose",
    "read_text",
    "screened",
]
