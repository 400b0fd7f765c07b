"""Tries a resource's pure functions on a manifest, with no server."""

import json

import msgspec

from gpuledger.model.settings.schema import Settings


def facts_of(resource, manifest, settings=None):
    """Decodes the manifest as a server's reply is decoded. An object that is not worth keeping has no facts."""
    return resource.facts_of(msgspec.json.decode(json.dumps(manifest), type=resource.shape), settings or Settings())


def details_of(resource, manifest, settings=None):
    """Returns the facts as `{(subject's name, fact): [detail, ...]}`, with each detail as a dict."""
    found = {}
    for fact in facts_of(resource, manifest, settings):
        found.setdefault((fact.subject.name, fact.name), []).append(dict(fact.detail))
    return found
