"""Finds out whether a server has token counters, and says what to ask it for."""

from gpuledger.core.times import Interval
from gpuledger.model.counters import Figure
from gpuledger.sources.inference.dialects import Vocabulary
from gpuledger.sources.prometheus.client import Prometheus
from gpuledger.sources.prometheus.selectors import Selector


def find_counter_names(server: Prometheus, vocabulary: Vocabulary, period: Interval) -> tuple[str, ...]:
    """Returns the token metrics as the server spells them. For a site with none, this one request is all the cost."""
    listed = server.metric_names(*period)
    if not listed:
        return tuple(dict.fromkeys(vocabulary.usual_names))
    names = tuple(sorted(filter(vocabulary.meanings, listed)))
    return names if any(map(vocabulary.shows_a_model, names)) else ()


def select_counters(names: tuple[str, ...]) -> Selector:
    return Selector(names, split_labels=("pod", "instance", "hashed_api_key", "fairness_id"))


def output_names(names: tuple[str, ...], vocabulary: Vocabulary) -> list[str]:
    """Returns the metrics of output tokens. Every server has one, and its other counters travel with it."""
    return [name for name in names if any(one.figure == Figure.OUTPUT for one in vocabulary.meanings(name))]
