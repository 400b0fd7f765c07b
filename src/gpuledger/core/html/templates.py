"""The one configuration of Jinja. Every value is escaped, and a name that a template is not given is an error."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuledger.core import formatting

FORMAT_FILTERS = (
    formatting.number,
    formatting.percent,
    formatting.duration,
    formatting.money,
    formatting.rate,
    formatting.moment,
)


def create_environment(package: str) -> Environment:
    """Returns an environment for the `templates` folder of a package, with each of FORMAT_FILTERS under its name."""
    environment = Environment(
        loader=PackageLoader(package),
        autoescape=True,
        # Templates change only with an upgrade, so no page needs to look at their files again.
        auto_reload=False,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({function.__name__: function for function in FORMAT_FILTERS})
    return environment
