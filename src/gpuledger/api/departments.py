"""The call of `Ledger` that shows the tree of departments."""

from gpuledger.api.arguments import Where, parse_where
from gpuledger.api.base import LedgerBase
from gpuledger.core.errors import InputError
from gpuledger.core.period import Period, parse_month
from gpuledger.model.results.departments import DepartmentTree


class Departments(LedgerBase):
    def departments(
        self, period: Period | None = None, *, where: Where = (), statement: bool = False
    ) -> DepartmentTree:
        """Returns the tree of departments and teams, with a subtotal at every level.

        With `statement`, the period is a month, and the amounts are all the lines of that month's statement.
        """
        from gpuledger.api.queries.books import StatementQuery
        from gpuledger.api.queries.departments import DepartmentTreeQuery
        from gpuledger.books.departments.tree import tree_of_statement

        if statement:
            return tree_of_statement(self._ask(StatementQuery(month_of_statement(period, where))))
        return self._ask(DepartmentTreeQuery(self._period_or_all(period), parse_where(where)))


def month_of_statement(period: Period | None, where: Where) -> str:
    if not (period and period.month) or where:
        raise InputError("A statement is for one whole month. Give the month, and no conditions.")
    return parse_month(period.month)
