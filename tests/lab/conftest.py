import pytest

from tests.lab.site import Site
from tools.labcloud import lab


@pytest.fixture
def site():
    site = Site(lab.current())
    yield site
    site.tidy_up()
