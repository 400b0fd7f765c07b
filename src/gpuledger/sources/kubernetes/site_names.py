"""The names of resources, labels and annotations that matter at a site, worked out once for all of its objects."""

import re
from functools import lru_cache
from threading import Lock

from cachetools import LRUCache, cached

from gpuledger.model.object_metadata import telemetry_for_ingest
from gpuledger.model.settings.schema import Settings
from gpuledger.sources.exporters.fractions import reader_for
from gpuledger.sources.exporters.kube_state import resource_pattern


class SiteNames:
    def __init__(self, settings: Settings) -> None:
        # The cache goes by the id of the settings, which no others can get while these are kept.
        self._settings = settings
        self.telemetry = telemetry_for_ingest(settings)
        self.fractions = reader_for(self.telemetry)
        self.vocabulary = self.fractions.vocabulary
        self.is_gpu_resource = lru_cache(maxsize=1024)(re.compile(resource_pattern(self.telemetry), re.I).fullmatch)
        """Tells whether a resource, as `resource_key` spells it, is billed."""


@cached(LRUCache(maxsize=4), key=id, lock=Lock())
def names_in(settings: Settings) -> SiteNames:
    return SiteNames(settings)
