"""The one place where a caller's scope is enforced. Routes and pages get their data from `Views` and nowhere else."""

from gpuledger.web.views.actions import ActionViews
from gpuledger.web.views.books import BookViews
from gpuledger.web.views.decisions import DecisionViews
from gpuledger.web.views.hardware import HardwareViews
from gpuledger.web.views.usage import UsageViews


class Views(UsageViews, BookViews, DecisionViews, ActionViews, HardwareViews):
    """The ledger as one request's caller may see it.

    Where a method takes `team`, it gives only what that team may see. That argument is a name, never a glob.
    """
