"""Tables that sort, page and download. Every table of the pages is one, and the API's lists share their files."""

from gpuledger.web.tables.columns import Column
from gpuledger.web.tables.table import ROWS_ON_A_PAGE, Arrangement, Table, Tables

__all__ = ["ROWS_ON_A_PAGE", "Arrangement", "Column", "Table", "Tables"]
