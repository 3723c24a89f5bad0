import pytest

from tests.server.playground.page import KEY, PLAIN, Page
from tests.support.relay import Relay
from tests.support.server import Server


@pytest.fixture(scope="module")
def browsers(tmp_path_factory):
    """Gives a browser by name, which starts when it is first wanted."""
    started = {}

    def named(name):
        if name not in started:
            started[name] = Page(name, tmp_path_factory.mktemp("downloads"))
        return started[name]

    yield named
    for browser in started.values():
        browser.driver.quit()


@pytest.fixture(params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def page(request, browsers, tmp_path):
    """No test may make the page throw, or try what its policy forbids."""
    page = browsers(request.param)
    page.relay = Relay()
    page.folder = tmp_path
    page.resize(1280, 800)
    yield page
    faults = page.leave()
    page.relay.close()
    assert not faults


@pytest.fixture(scope="module")
def demo():
    with Server("demo", *PLAIN, key=KEY) as server:
        yield server
