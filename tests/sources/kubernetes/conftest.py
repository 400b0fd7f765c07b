import pytest

from tests.sources.kubernetes.site import Site


@pytest.fixture
def site(monkeypatch):
    site = Site()
    monkeypatch.setenv("KUBECONFIG", str(site.cluster.folder / "kubeconfig"))
    yield site
    site.remove()
