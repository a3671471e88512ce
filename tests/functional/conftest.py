import contextlib
import pkgutil
import re
from unittest import mock

import jsonschema
import pytest
import sqlalchemy

import nova_uniserver.demo  # noqa: F401 (before anything else imports Nova)
from nova_uniserver.compat import abilities

if not abilities.CLAIMS:
    from tests.functional import ocata

    ocata.install()

from tests.functional.site import Site

# Each cloud's API compiles the same routes, which are more than Python keeps.
re._MAXCACHE = 10_000


class Statements(dict):
    """Compiled SQL, for all clouds. Each has engines of its own, all for SQLite."""

    def get(self, key):
        return super().get(key[1:])

    def __setitem__(self, key, compiled):
        super().__setitem__(key[1:], compiled)


@pytest.fixture(autouse=True, scope="session")
def _compile_each_statement_once():
    """That is a sixth of a short test's work."""
    if not hasattr(sqlalchemy, "Engine"):
        # Before 2.0 its keys are not made to be shared.
        return
    statements = Statements()
    sqlalchemy.event.listen(
        sqlalchemy.Engine,
        "engine_connect",
        lambda connection: connection.execution_options(compiled_cache=statements),
    )


@pytest.fixture(autouse=True, scope="session")
def _prepare_each_schema_once():
    """For each request, Nova builds a class and placement checks the schema itself."""

    def once(prepare):
        made = {}

        def remembered(schema, *args, **more):
            key = repr((schema, args, more))
            if key not in made:
                made[key] = prepare(schema, *args, **more)
            return made[key]

        return remembered

    draft = jsonschema.validators.validator_for({})
    nova = "nova.api.validation.validators._SchemaValidator"
    with (
        mock.patch(nova, once(pkgutil.resolve_name(nova))),
        mock.patch.object(draft, "check_schema", once(draft.check_schema)),
    ):
        yield


@pytest.fixture(autouse=True, scope="module")
def _take_shortcuts():
    """Ocata lacks most of what they patch."""
    with pytest.MonkeyPatch.context() as patch:
        if abilities.CLAIMS:
            from tests.functional import shortcuts

            for shortcut in shortcuts.ALL:
                shortcut(patch)
        yield


@pytest.fixture
def open_site():
    """Starts an embedded cloud with hosts named a, b, c and so on."""
    with contextlib.ExitStack() as stack:

        def start(hosts=3, options=None, vcpus=8, cells=1, recovery=False):
            site = stack.enter_context(Site(options, cells))
            for name in "abcdefgh"[:hosts]:
                site.add(name, vcpus=vcpus)
            if recovery:
                site.start_drains()
            return site

        yield start


@pytest.fixture
def site(open_site):
    return open_site()
