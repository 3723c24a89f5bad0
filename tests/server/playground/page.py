"""The playground as its tests use it."""

import os
import subprocess

from selenium.webdriver.common.keys import Keys

from tests.support.browsers import Browser
from tests.support.stock import decode_picture

KEY = "open sesame"
AWKWARD = '@it\'s <img src=x> "$(touch ran)" `touch ran` \\ ! 猫\nsecond line'
PLAIN = ("--dtype=float32", "--enforce-eager")


def pixels(path):
    return decode_picture(path.read_bytes())


class Page(Browser):
    """A test gives it a `relay` to reach servers through, and a `folder` for its downloads and commands."""

    relay = None
    folder = None

    def visit(self, server):
        self.relay.lead_to(server.port)
        self.open(self.relay.url)
        if server.headers:
            self.type("#key", KEY + Keys.ENTER)
        self.visible("#prompt")

    def fill(self, **fields):
        for name, value in fields.items():
            self.type(f"#{name}", value)

    def add(self, field, *paths):
        for path in paths:
            self.choose_files(f"#{field}", path)
            self.wait(lambda path=path: path.name in self.files(field))

    def files(self, field):
        return [each.get_property("textContent") for each in self.all(f"#{field}-files span")]

    def errors(self):
        """Every message that is shown, by its element's id."""
        script = "return [...document.querySelectorAll('.error:not(:empty)')].map((p) => [p.id, p.textContent])"
        return dict(self.run(script))

    def refusals(self):
        self.click("#generate")
        return self.wait(self.errors)

    def generate(self):
        """The result's file."""
        before = len(self.all("#gallery button"))
        self.click("#generate")
        self.wait(lambda: len(self.all("#gallery button")) > before or self.errors())
        assert self.errors() == {}
        return self.result()

    def result(self):
        return self.download("#download", self.folder)

    def restore(self, path):
        """What the page says of a dropped file."""
        self.drop("#stage", path)
        self.wait_for_text("#notice", path.name)
        return self.text("#notice")

    def run_command(self, command=None):
        """The file that the page's curl command writes."""
        environment = os.environ | {"IMPASTO_API_KEY": KEY, "no_proxy": "*"}
        subprocess.run(["sh", "-c", command or self.text("#curl")], cwd=self.folder, env=environment, check=True)
        assert not (self.folder / "ran").exists()
        return next(self.folder.glob("result.*"))
