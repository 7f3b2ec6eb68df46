"""Questions about tables, for mapo.py: WikiTableQuestions, or a directory of your own.

The data set is Pasupat and Liang's (https://arxiv.org/abs/1508.00305, CC BY-SA 4.0).

A file becomes a `Table` in `spreadsheet` or `release`. A `Question` adds its `literals` and
`features`, and a `Program` of the `language` answers it.
"""

from pathlib import Path

from .task import WikiTables

__all__ = ["SHIPPED_POLICY", "WikiTables"]

SHIPPED_POLICY = Path(__file__).with_name("policy.pt")  # for --ask without --resume
