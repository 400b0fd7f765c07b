"""The routes of the HTTP API. Each answer is the JSON of the command of the same name, within the caller's scope.

The docstrings of the routes are their descriptions in the OpenAPI document.
"""
