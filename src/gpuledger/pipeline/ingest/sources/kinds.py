"""The list of the sources that `gpuledger ingest` can read."""

from gpuledger.core.errors import InputError
from gpuledger.pipeline.ingest.sources.file import FileSource
from gpuledger.pipeline.ingest.sources.kubernetes import KubernetesSource
from gpuledger.pipeline.ingest.sources.protocol import AddressedSource, IngestContext, IngestRequest, Source
from gpuledger.pipeline.ingest.sources.server import ServerSource
from gpuledger.pipeline.ingest.sources.slurm import SlurmSource

# The first kind that recognises an address reads it. Any address can be a file's, so files come last.
SOURCES: tuple[type[AddressedSource], ...] = (ServerSource, SlurmSource, KubernetesSource, FileSource)


def open_source(context: IngestContext, request: IngestRequest) -> Source:
    kind = next(kind for kind in SOURCES if kind.recognises(request.address))
    if request.connection.selector and not kind.takes_selector:
        raise InputError(f"--selector narrows a server's queries, and {request.address} is no server. Leave it out.")
    return kind.open(context, request)
